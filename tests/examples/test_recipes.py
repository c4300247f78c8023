"""The recipes run as the docs print them, and each continues its sequence rightly."""

import re
from pathlib import Path
from types import SimpleNamespace

import torch
from harness import FP32_TOLERANCE, assert_close

PAGE = Path(__file__).parents[2] / "docs" / "recipes.md"


def test_a_hit_a_fork_and_a_swap_equal_one_pass_over_the_sequence():
    torch.manual_seed(0)
    names = {}
    exec("".join(re.findall(r"```python\n(.*?)```", PAGE.read_text().partition("## transformers")[0], re.S)), names)
    ran = SimpleNamespace(**names)
    whole = ran.layer(torch.cat([ran.shared, ran.other_question, ran.next_tokens[None, 2:], ran.last_token[None]], 1))
    assert_close(torch.cat([ran.after_hit[0], ran.after_fork[2:], ran.after_swap]), whole[0, 64:], FP32_TOLERANCE)
