"""The back ends. torch has `build`, which returns a runner. triton and sm90 have `program`, which `gpu` runs."""
