"""What the words of an error say about who meant it. They may support a cause, and never decide one."""

from __future__ import annotations

import enum
import re

_FROM_COMPILER = re.compile(r"^(InductorError|InternalTorchDynamoError)|LoweringException")


class Wording(enum.Enum):
    """Kinds of error text, each with its pattern. The first that matches counts."""

    DEVICE_CHECK = r"device-side assert|operation not permitted"
    INTERNAL = (
        r"(?-i:INTERNAL|STATUS_[A-Z]|LLVM)|internal (assert|error)|please report|check failed|to be true, but got false"
        r"|(CUDA|cuDNN|cuFFT|cusolver|MKL|oneDNN|dnnl) error|(could not|unable to) (construct|create|find) an?\b"
        r"|failed with|unreachable"
    )
    UNSUPPORTED = (
        r"(\bnot|n't) (yet |currently |be )?(implemented|support|work)|unimplemented|unsupported|NotImplemented"
        r"|no support|only (currently )?(support|implemented)|data-dependent|\blimit\b"
    )
    ARGUMENT_CHECK = (
        r"\b(must|should|expect(s|ed)?|requires?|required|needs? to|ha(s|ve) to|cannot|can't|can not|can only|only"
        r"|invalid|incompatible|inconsistent|mismatch(es)?|got|but (found|received|was|has)|at (least|most)|too (large"
        r"|small|big|many|few)|(not|n't) (match|allowed|compatible|equal|divisible|positive|broadcastable|in)"
        r"|not (a )?valid|negative|singular|exceeds|repeated|duplicate|out(side| of)( the)?( valid)? (range|bounds?))\b"
    )
    OTHER = ""

    @property
    def is_check(self) -> bool:
        return self in (Wording.DEVICE_CHECK, Wording.ARGUMENT_CHECK)


def is_from_compiler(title: str) -> bool:
    return _FROM_COMPILER.search(title) is not None


def wording_of(title: str) -> Wording:
    if is_from_compiler(title):  # its checks are of its own data, so their words say nothing about the call
        return Wording.UNSUPPORTED if re.search(Wording.UNSUPPORTED.value, title, re.IGNORECASE) else Wording.INTERNAL
    return next(wording for wording in Wording if re.search(wording.value, title, re.IGNORECASE))
