"""Check that vLLM generates the same greedy tokens with flashdelta's plugin as without it.

    python examples/vllm_parity.py --model Qwen/Qwen3.5-0.8B --max-model-len 8192

It takes vLLM's engine arguments. Kernels round differently, so two runs may part where two tokens all but tie; that is
reported, and passes. Parting anywhere else fails.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

NEW_TOKENS = 64
TIE = 0.25  # in log probability: two steps of a bf16 logit between 16 and 32
RESULT_VARIABLE = "FLASHDELTA_PARITY_RESULT"
QUESTIONS = ("The capital of France is", "def fibonacci(n):", "Entry 3 says that", "In short, the entries show")


def prompts():
    """Short and long ones. The long ones share prefixes."""
    entries = [f"Entry {n}: crate {n * 37 % 101} holds {n * n % 89} lamps.\n" for n in range(200)]
    return ["".join(entries[:count]) + question for count in (0, 7, 200) for question in QUESTIONS]


def generate(result):
    """Write each prompt's steps: the chosen token, and the likeliest ones' log probabilities."""
    from vllm import LLM, EngineArgs, SamplingParams
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    arguments = EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args()
    llm = LLM.from_engine_args(EngineArgs.from_cli_args(arguments))
    greedy = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=5)
    # The second round finds the first in the prefix cache, if that is on.
    outputs = [request.outputs[0] for _ in range(2) for request in llm.generate(prompts(), greedy)]
    steps = [
        [
            (str(token), {other: entry.logprob for other, entry in likeliest.items()})
            for token, likeliest in zip(output.token_ids, output.logprobs, strict=True)
        ]
        for output in outputs
    ]
    result.write_text(json.dumps(steps))


def run(*, plugin):
    """Generate in a new process, because vLLM loads plugins once."""
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        variables = {"FLASHDELTA_VLLM": str(int(plugin)), "VLLM_LOGGING_LEVEL": "INFO", RESULT_VARIABLE: str(result)}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        took_over = False
        with subprocess.Popen([sys.executable, __file__, *sys.argv[1:]], env=os.environ | variables, **pipes) as child:
            for line in child.stdout:
                print(line, end="")
                took_over |= "flashdelta runs" in line
        if not result.exists():
            sys.exit(child.returncode)
        if plugin and not took_over:
            sys.exit("The plugin took over no layer, so there is nothing to compare. See the log above.")
        return json.loads(result.read_text())


def compare(stock, ours):
    """Whether one prompt's two runs agree, and how."""
    for index, ((token, likeliest), (our_token, our_likeliest)) in enumerate(zip(stock, ours, strict=True)):
        if token != our_token:
            gap = max(
                likeliest[token] - likeliest.get(our_token, -float("inf")),
                our_likeliest[our_token] - our_likeliest.get(token, -float("inf")),
            )
            return gap <= TIE, f"parts at token {index}, where the two choices are {gap:.3f} apart"
    return True, f"all {len(stock)} tokens are the same"


def main():
    if result := os.environ.get(RESULT_VARIABLE):
        return generate(Path(result))
    ours, stock = run(plugin=True), run(plugin=False)
    verdicts = [compare(*pair) for pair in zip(stock, ours, strict=True)]
    for number, (agrees, how) in enumerate(verdicts):
        print(f"{'ok  ' if agrees else 'FAIL'} prompt {number}: {how}")
    return int(not all(agrees for agrees, _ in verdicts))


if __name__ == "__main__":
    sys.exit(main())
