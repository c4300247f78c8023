"""Speed and log-probability error of your model in a serving engine, with flashdelta's plugin and without.

    python benchmarks/engines.py vllm --model Qwen/Qwen3.5-0.8B --max-model-len 9216
    python benchmarks/engines.py sglang --model Qwen/Qwen3.5-0.8B --context-length 9216

Arguments that are not listed here go to the engine. Two engines' greedy tokens soon part even with the same kernels, so
each is scored on its own tokens, against the model in fp32 in transformers.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ARMS = {"stock": "0", "flashdelta": "1"}  # the value of the plugin's switch
LIKELIEST = 5
ALLOWED_ERROR = 2.0  # times the stock engine's own
SHORT_PROMPT, FIRST_TOKENS = 32, 8
QUESTIONS = ("The capital of France is", "def fibonacci(n):", "Entry 3 says that", "In short, the entries show")


class VLLM:
    switch, proof = "FLASHDELTA_VLLM", "flashdelta runs"  # the log has this once the plugin has taken a layer over

    def __init__(self, model, arguments):
        os.environ["VLLM_LOGGING_LEVEL"] = "INFO"
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
        from vllm import LLM, EngineArgs
        from vllm.utils.argparse_utils import FlexibleArgumentParser

        parsed = EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(["--model", model, *arguments])
        self.llm = LLM.from_engine_args(EngineArgs.from_cli_args(parsed))

    def generate(self, prompts, new_tokens, likeliest=None):
        """For each prompt: its greedy tokens and, if asked for, each step's likeliest (token, log probability)."""
        from vllm import SamplingParams

        greedy = SamplingParams(
            temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False, logprobs=likeliest
        )
        requests = self.llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], greedy, use_tqdm=False)
        return [
            (list(out.token_ids), [[(token, step[token].logprob) for token in step] for step in out.logprobs or ()])
            for out in (request.outputs[0] for request in requests)
        ]


class SGLang:
    switch, proof = "FLASHDELTA_SGLANG", "flashdelta runs"

    def __init__(self, model, arguments):
        os.environ.setdefault("SGLANG_HOST_IP", "127.0.0.1")
        from sglang.srt.entrypoints.engine import Engine
        from sglang.srt.plugins import load_plugins
        from sglang.srt.server_args import prepare_server_args

        load_plugins()  # as `sglang serve` does, since a plugin may change the arguments
        self.engine = Engine(server_args=prepare_server_args(["--model-path", model, *arguments, "--log-level=info"]))

    def generate(self, prompts, new_tokens, likeliest=None):
        """As for vLLM."""
        greedy = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
        scores = {"return_logprob": True, "top_logprobs_num": likeliest} if likeliest else {}
        answers = []
        for out in self.engine.generate(input_ids=prompts, sampling_params=greedy, **scores):
            steps = out["meta_info"].get("output_top_logprobs", ())
            answers.append((out["output_ids"], [[(token, logprob) for logprob, token, _ in step] for step in steps]))
        return answers


ENGINES = {"vllm": VLLM, "sglang": SGLang}


def scored_prompts(tokenizer):
    """Short and long ones. The long ones share prefixes."""
    entries = [f"Entry {n}: crate {n * 37 % 101} holds {n * n % 89} lamps.\n" for n in range(100)]
    return [tokenizer.encode("".join(entries[:count]) + text) for count in (0, 7, 100) for text in QUESTIONS]


def measure(engine, tokenizer, args):
    # The second round finds the first in the prefix cache, if that is on.
    prompts = scored_prompts(tokenizer)
    answers = [answer for _ in range(2) for answer in engine.generate(prompts, args.new_tokens, LIKELIEST)]
    rng = random.Random(0)

    def ms(batch, prompt_tokens, new_tokens):
        fresh = [rng.choices(range(len(tokenizer)), k=prompt_tokens) for _ in range(batch)]  # in no prefix cache
        start = time.perf_counter()
        engine.generate(fresh, new_tokens)
        return 1e3 * (time.perf_counter() - start)

    def per_token(batch):
        longer, shorter = (ms(batch, SHORT_PROMPT, FIRST_TOKENS + more) for more in (args.new_tokens, 0))
        return (longer - shorter) / args.new_tokens

    turns = range(1 + args.rounds)  # the first warms up
    times = {f"first token of {n}, ms": [ms(1, n, 1) for _ in turns][1:] for n in args.prompt_tokens}
    times |= {f"each token at batch {n}, ms": [per_token(n) for _ in turns][1:] for n in args.batches}
    return {"times": times, "answers": [(prompt, *answer) for prompt, answer in zip(prompts * 2, answers, strict=True)]}


def run_arm(arm, engine):
    """In a new process, because an engine loads its plugins once."""
    with tempfile.TemporaryDirectory() as folder:
        result, took_over = Path(folder, "result.json"), False
        command = [sys.executable, *sys.argv, "--arm-result", result]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen(command, env=os.environ | {engine.switch: ARMS[arm]}, **pipes) as child:
            for line in child.stdout:
                print(line, end="", file=sys.stderr)
                took_over |= engine.proof in line
        if not result.exists():
            sys.exit(f"The {arm} engine failed. See its log above.")
        if arm == "flashdelta" and not took_over:
            sys.exit("The plugin took over no layer, so there is nothing to compare. See the log above.")
        return json.loads(result.read_text())


def add_errors(results, model_name, device):
    import torch
    from transformers import AutoModelForCausalLM

    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    # By default transformers fetches kernels from its hub, and the reference would be no more exact than they are.
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32, use_kernels=False).to(device).eval()
    for result in results.values():
        errors = []
        for prompt, tokens, steps in result["answers"]:
            with torch.inference_mode():
                ids = torch.tensor([prompt + tokens[:-1]], device=device)
                exact = model(ids, use_cache=False, logits_to_keep=len(tokens)).logits[0].log_softmax(-1).cpu()
            errors += [found - row[t].item() for row, step in zip(exact, steps, strict=True) for t, found in step]
        result["error"] = statistics.fmean(error**2 for error in errors) ** 0.5


def report(results):
    def spread(ms):
        return f"{statistics.median(ms):.2f} ({min(ms):.2f} to {max(ms):.2f})"

    def line(label, stock, ours, ratio):
        print(f"{label:32}{stock:>30}{ours:>30}{ratio:>8}")

    stock, ours = (results[arm] for arm in ARMS)
    line("median (least to most)", *ARMS, "ratio")
    for label, theirs in stock["times"].items():
        ms = ours["times"][label]
        line(label, spread(theirs), spread(ms), f"{statistics.median(ms) / statistics.median(theirs):.2f}")
    if "error" in stock:
        ratio = f"{ours['error'] / stock['error']:.2f}" if stock["error"] else ""
        line("log-probability error, rms", f"{stock['error']:.4f}", f"{ours['error']:.4f}", ratio)


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def main():
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter, allow_abbrev=False)
    parser.add_argument("engine", choices=ENGINES)
    parser.add_argument("--model", required=True)
    parser.add_argument("--prompt-tokens", type=positive, nargs="+", default=[1024, 8192])
    parser.add_argument("--batches", type=positive, nargs="+", default=[1, 32, 128])
    parser.add_argument("--new-tokens", type=positive, default=64)
    parser.add_argument("--rounds", type=positive, default=5)
    parser.add_argument("--reference-device", help="for the fp32 model, which runs after the engines have stopped")
    parser.add_argument("--no-reference", action="store_true", help="report speed alone")
    parser.add_argument("--json", type=Path, help="write every sample here")
    parser.add_argument("--arm-result", type=Path, help=argparse.SUPPRESS)
    args, engine_arguments = parser.parse_known_args()

    if args.arm_result:
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(
            args.model, trust_remote_code="--trust-remote-code" in engine_arguments
        )
        engine = ENGINES[args.engine](args.model, engine_arguments)
        args.arm_result.write_text(json.dumps(measure(engine, tokenizer, args)))
        return

    # The plugin goes first, so that a refusal costs one start and not two.
    results = {arm: run_arm(arm, ENGINES[args.engine]) for arm in reversed(ARMS)}
    try:
        if not args.no_reference:
            add_errors(results, args.model, args.reference_device)
    finally:  # the times stand even if the fp32 model does not fit
        report(results)
        if args.json:
            args.json.write_text(json.dumps(results) + "\n")
    if not args.no_reference and not results["flashdelta"]["error"] <= ALLOWED_ERROR * results["stock"]["error"]:
        sys.exit(f"The plugin's error is more than {ALLOWED_ERROR:g} times the stock engine's.")


if __name__ == "__main__":
    main()
