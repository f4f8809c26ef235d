"""What a file can't show. The estimate takes the likeliest reading, and the top of its range the costliest."""

from dataclasses import dataclass, field


@dataclass(slots=True)
class Assumptions:
    worst_case: bool = False
    readings: dict[str, None] = field(default_factory=dict)  # an ordered set

    def in_worst_case(self, reading: str) -> bool:
        """Whether to take a reading that is less likely and needs more memory: only in the worst case.

        `reading` completes "The upper end of the range allows for ...".
        """
        self.readings[reading] = None
        return self.worst_case
