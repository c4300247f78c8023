"""Every kernel. Importing this hashes them in a fixed order, which has to come before any is compiled."""

from .chain import chain_kernel
from .claims import claims_kernel
from .conv import conv_kernel
from .launch import settle_cache_keys
from .norm import norm_kernel
from .prepare import prepare_kernel
from .recurrence import recurrence_kernel
from .scan import scan_kernel
from .scatter import scatter_kernel
from .schedule import schedule_kernel
from .split import split_kernel
from .window import window_kernel

settle_cache_keys(
    *(schedule_kernel, split_kernel, prepare_kernel, scan_kernel, chain_kernel),
    *(recurrence_kernel, conv_kernel, norm_kernel, scatter_kernel, window_kernel, claims_kernel),
)
