"""For a few tokens, transformers copies each one's experts and multiplies them as a batch (integrations/moe.py)."""

from typing import NamedTuple

from calc.core.dtypes import BFLOAT16, DType
from calc.devices.hardware import Hardware

_LAUNCH_SECONDS, _LOOP_SECONDS = 12e-6, 17.5e-6  # as transformers reckons them: for a kernel, and for an expert


class ExpertCopies(NamedTuple):
    """Of one projection's weights. Whether they are made depends on the card's bandwidth."""

    projection_bytes: int  # of one expert
    expert_bytes: int  # both of its projections
    dtype: DType
    tokens: int
    top_k: int
    experts: int

    def bytes_on(self, hardware: Hardware, bandwidth: float) -> int:
        """None unless transformers expects that to be quicker than the grouped product."""
        if not bandwidth:
            return 0
        copies, seconds = self.tokens * self.top_k, self.expert_bytes / bandwidth
        chosen = self.experts * (1 - (1 - self.top_k / self.experts) ** self.tokens)
        if hardware.capability[0] in (9, 10) and self.dtype == BFLOAT16:  # one kernel, and no loop on the host
            grouped = max(84 * _LAUNCH_SECONDS, chosen * seconds)
        else:
            grouped = 82 * _LAUNCH_SECONDS + chosen * (_LOOP_SECONDS + seconds)
        return copies * self.projection_bytes if max(73 * _LAUNCH_SECONDS, 3 * copies * seconds) < grouped else 0
