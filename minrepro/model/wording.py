"""What the words of an error say about who meant it. They are evidence only together with what other runs show."""

from __future__ import annotations

import enum
import re

_FROM_COMPILER = re.compile(r"^(InductorError|InternalTorchDynamoError)|LoweringException")


class Wording(enum.Enum):
    """Kinds of error text, each with its pattern. The first that matches counts."""

    # No kernel could accept these, so another back end that passes has only left out the check.
    MISUSE = (
        r"out of (range|bounds?)|outside the valid range|is not in \[|modified by an inplace operation|a second time"
        r"|does not require grad|only (defined )?for scalar|not have been used in the graph|leaf Variable"
        r"|same device|to be on \w+,? but|device type tensor to numpy|Input type \(.*\) and weight type"
        r"|grad requires real|single memory location|carry output must have equal types|divisible by"
        r"|finished reduction in the prior|output of CUDAGraphs that has been overwritten|Recomputed values for"
        # Under XLA's own status, the capture is one that XLA or cuDNN began.
        r"|^(?!.*(?-i:INTERNAL)).*(when stream is capturing|during (CUDA graph )?capture)"
    )
    KERNEL_CHECK = r"device-side assert"
    INTERNAL = (
        r"(?-i:INTERNAL|STATUS_[A-Z]|LLVM)|internal (assert|error)|please report|check failed|to be true, but got false"
        r"|(CUDA|cuDNN|cuFFT|cusolver|MKL|oneDNN|dnnl) error|could not (construct|create) a|unable to find an engine"
        r"|failed with|unreachable"
    )
    UNSUPPORTED = (
        r"(\bnot|n't) (yet |currently |be )?(implemented|support)|unimplemented|unsupported|NotImplemented|no support"
        r"|only (currently )?(support|implemented)|does not work for|data-dependent"
    )
    ARGUMENT_CHECK = (
        r"\b(must|should|expect(s|ed)?|requires?|required|needs? to|ha(s|ve) to|cannot|can't|can not|can only|only"
        r"|invalid|incompatible|inconsistent|mismatch(es)?|got|but (found|received|was|has)|at (least|most)|too (large"
        r"|small|big|many|few)|(not|n't) (match|allowed|compatible|equal|divisible|positive|broadcastable)"
        r"|not (a )?valid|negative|singular|exceeds|appears multiple|repeated|duplicate|has no dim\w*)\b"
    )
    OTHER = ""

    @property
    def is_check(self) -> bool:
        return self in (Wording.MISUSE, Wording.KERNEL_CHECK, Wording.ARGUMENT_CHECK)


def wording_of(title: str) -> Wording:
    if _FROM_COMPILER.search(title):  # its checks are of its own data, so their words say nothing about the call
        return Wording.UNSUPPORTED if re.search(Wording.UNSUPPORTED.value, title, re.IGNORECASE) else Wording.INTERNAL
    return next(wording for wording in Wording if re.search(wording.value, title, re.IGNORECASE))
