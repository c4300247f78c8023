"""Reaches below the public calls, for tests that compile or launch single kernels."""

import pytest

import flashdelta as fd
from flashdelta import plans
from flashdelta.backends.triton.views import describe


def views_of(phase, case, **options):
    """A case's operands, with its results allocated, and the kernels' view of them. Nothing runs."""
    seen = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plans, "_plans", {})
        patch.setattr(
            plans, "_runner", lambda x, problem, _: seen.append((x, describe(x, problem))) or (lambda _: None)
        )
        getattr(fd, phase)(**case, **options)
    return seen[0]
