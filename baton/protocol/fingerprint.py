"""What two workers must share before one may decode from the other's pages."""

from dataclasses import dataclass, fields

PROTOCOL_VERSION = 5


@dataclass(frozen=True)
class Fingerprint:
    architecture: str
    rope: str
    kv_dtype: str
    page_size: int
    page_layout: str
    tokenizer: str
    weights: str
    template: str = ""
    generation: str = ""
    """This covers the end-of-sequence tokens and the defaults for sampling."""
    parsers: str = ""
    quantization: str = "none"

    def differences(self, other: "Fingerprint") -> list[str]:
        """Name each field in which `other` differs. Two workers may pair only if there is none."""
        differences = []
        for field in fields(self):
            ours = getattr(self, field.name)
            theirs = getattr(other, field.name)
            if theirs != ours:
                differences.append(f"{field.name} is {theirs}, not {ours}")
        return differences

    def mismatch(self, other: "Fingerprint") -> str | None:
        return "; ".join(self.differences(other)) or None
