"""The macros and scalars that both kernels take. `csrc/variant.cuh` gives them their C++ names."""

from collections.abc import Iterable

from ...spec.drafts import DraftMode
from .nvrtc import Macros
from .params import Struct, element_type


def macros(params: Struct, mapped: Iterable[str] = (), /, **own: int | str) -> Macros:
    """The shared macros and a kernel's own. `NAME_TYPE` is the element type of each operand in `params` or `mapped`."""
    views = params.views
    problem, options = views.problem, views.problem.options
    types = params.element_types | {name: element_type(views, name) for name in mapped}
    values: dict[str, int | str] = {
        "PARAMS_FIELDS": params.body,
        "SCALARS_FIELDS": params.inner_bodies["Scalars"],
        "STRIDE": params.stride_type,
        **{f"{name.upper()}_TYPE": c_type for name, c_type in types.items()},
        "KEY_DIM": problem.key_dim,
        "VALUE_DIM": problem.value_dim,
        "KEY_MAJOR": views.key_major,
        "CHANNEL_DECAY": problem.rule != "gdn",
        "CHANNEL_GATES": problem.rule == "gdn2",
        "BOUNDED": options.lower_bound is not None,
        "SOFTPLUS": options.lower_bound is None and views.pointer["A_log"] is not None,
        "RAW_BETA": options.raw_beta,
        "ALIGNED_STATES": all(p is None or p.alignment == 16 for p in views.pointers("source target snapshots")),
        "SNAPSHOTS": problem.snapshots > 0,
        "TABLE": problem.table_width > 0,
        "ROLLING": problem.drafts is DraftMode.ROLLING,
        "NORM": views.pointer["norm_weight"] is not None,
        "CONV_WIDTH": problem.conv_width * views.has_conv,
        **own,
    }
    return tuple((name, value if isinstance(value, str) else str(int(value))) for name, value in values.items())


def add_scalars(params: Struct) -> None:
    """The options that cost too little to be worth a variant."""
    views = params.views
    options, fields = views.problem.options, Struct(views)
    fields.add_numbers("i32", l2norm=options.l2norm)
    fields.add_numbers(
        "f32", scale=views.problem.scale, lower_bound=options.lower_bound or 0, beta_factor=1 + options.allow_neg_eigval
    )
    params.add_struct("Scalars", "scalars", fields)
