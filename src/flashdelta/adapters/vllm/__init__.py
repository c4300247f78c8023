"""Drop-ins for two of vLLM's GDN calls, which need no vLLM. `plugin` takes over its layers instead."""

from .calls import fused_gdn_decode_post_conv_mtp, fused_recurrent_gated_delta_rule_packed_decode

__all__ = ["fused_gdn_decode_post_conv_mtp", "fused_recurrent_gated_delta_rule_packed_decode"]
