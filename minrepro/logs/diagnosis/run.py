"""Rules for what went wrong in the run itself, and for errors that are only the echo of something earlier."""

from __future__ import annotations

import re
from collections.abc import Iterator

from minrepro.logs.diagnosis.base import Certainty, Diagnosis, Evidence
from minrepro.logs.failures import is_about_the_gpu
from minrepro.model.memory import in_words, request_in
from minrepro.model.messages import is_sticky

_ASSERTIONS = {
    r"(?:t|cur_target)>=0&&(?:t|cur_target)<n_classes": (
        "A class label is out of range: the loss needs each target to be at least 0 and below the number of "
        "classes, or "
        "equal to `ignore_index`. Print the smallest and the largest target, and the size of the class axis."
    ),
    r"srcIndex<srcSelectDimSize|gatherkernelindexoutofbounds": (
        "An index is out of range in an embedding or another lookup, such as a token beyond the vocabulary or a "
        "position beyond the longest sequence. Compare the largest index with the table's size."
    ),
    r"indexoutofbounds|idx_dim>=0&&idx_dim<index_size|dstIndex<dst": (
        "An index is out of bounds in an indexing, gather or scatter call. The same batch on the CPU names it."
    ),
    r"(?:input|target)_val>=zero&&(?:input|target)_val<=one|\*input>=0": (
        "A value that reached `binary_cross_entropy` is outside [0, 1], or is NaN. Use the loss `with_logits`, "
        "and look for NaN."
    ),
    r"probabilitytensorcontains": (
        "The probabilities given to `multinomial` hold a NaN, an infinity or a negative number."
    ),
}
_ECHO = (
    "After a failed assertion the GPU rejects every call, so any CUDA, cuDNN or cuBLAS error below it is only its echo."
)
_OUT_OF_MEMORY = (
    r"CUDAoutofmemory|CUDAerror:outofmemory|OUT_OF_MEMORY|OOMwhenallocating|Outofmemorywhiletrying|STATUS_ALLOC_FAILED"
)
_ON_CHIP = (
    r"[Ss]haredmemory(?:sizelimitexceeded:requested|,Required:)([0-9]{1,9}),(?:available|Hardwarelimit):([0-9]{1,6})"
)
_NO_ROOM_FOR_A_HANDLE = (
    r"(?:create(?:cublas|cudnn)handle:\w{5,6}_STATUS_ALLOC_FAILED|STATUS_ALLOC_FAILEDwhencalling`?cublasCreate)"
)
# What CUDA may answer NCCL. Only these words are quoted, since the text is a stranger's.
_CUDA_ANSWERS = (
    "unknown error",
    "initialization error",
    "invalid argument",
    "invalid device ordinal",
    "invalid device function",
    "operation not supported",
    "system not yet initialized",
    "peer access is not supported between these two devices",
)
_JOB_DEVICE = re.compile(r"/job:(ps|worker|chief|master)/(?:replica:\d{1,5}/)?task:\d{1,5}/(?:device:GPU|gpu):([0-9])")
_ROOM_FOR_A_HANDLE = 1 << 30
_SIZE = r"([0-9]{1,5}(?:\.[0-9]{1,2})?)([KMG])iB"
_SAID_TO_HAVE_ROOM = r"(?:I|[Ww]e|[Tt]here)(?:have|is)(?:enough|sufficient|plentyof)(?:free|GPU){0,2}(?:memory|VRAM)"
_ROOM_TO_SPARE = 1.25  # an allocator rounds a request up
_GROW = {
    "jax": " JAX takes most of the memory at its start, which `XLA_PYTHON_CLIENT_PREALLOCATE=false` prevents.",
    "tensorflow": (
        " TensorFlow takes nearly all of the memory at its start, which `TF_FORCE_GPU_ALLOW_GROWTH=true` prevents."
    ),
}


def kernel_assertions(evidence: Evidence) -> Iterator[Diagnosis]:
    for pattern, text in _ASSERTIONS.items():
        if evidence.find(rf"Assertion`?.{{0,200}}?(?:{pattern})"):
            yield Diagnosis(f"{text} {_ECHO}", Certainty.CAUSE, "usage")
            return


def hardware(evidence: Evidence) -> Iterator[Diagnosis]:
    if evidence.find("uncorrectableECCerror|ECC_UNCORRECTABLE|fallenoffthebus|uncorrectableNVLink"):
        text = "The GPU reports a hardware fault. Try another card, and tell the machine's administrator."
        yield Diagnosis(text, Certainty.CAUSE)


def _bytes_in(evidence: Evidence, *patterns: str) -> int | None:
    found = next(filter(None, (evidence.find(pattern.format(_SIZE)) for pattern in patterns)), None)
    return int(float(found[1]) * 1024 ** (1 + "KMG".index(found[2]))) if found else None


def _out_of_memory(evidence: Evidence, title: str) -> Diagnosis:
    request = request_in(title) or request_in("\n".join(evidence.paste.distinct_lines))
    capacity, free = _bytes_in(evidence, ";{}totalcapacity", "totalcapaci?tyof{}"), None
    if len(re.findall("Triedtoallocate", evidence.paste.packed)) == 1:  # or the numbers may be of two errors
        free = _bytes_in(evidence, ";{}free", "ofwhich{}isfree")
    text = "The GPU ran out of memory" + (f" on a request for {in_words(request.bytes)}" if request else "")
    if request and free and request.bytes * _ROOM_TO_SPARE < free:
        text += (
            f", although {in_words(free)} were free. So something else refused it: a limit on the process, or on "
            "Windows and WSL the host's own memory and page file."
        )
        return Diagnosis(text, Certainty.GUESS, "memory", "the output of `nvidia-smi` while the script runs")
    is_beyond_the_card = request and capacity and request.bytes > capacity
    if not is_beyond_the_card and evidence.find(_SAID_TO_HAVE_ROOM):
        text += ". If the card looks free before the run, the job itself fills it, or two processes share it."
        text += _GROW.get(evidence.framework or "", "")
        return Diagnosis(text, Certainty.GUESS, "memory", "the output of `nvidia-smi` while the script runs")
    if is_beyond_the_card and capacity:
        text += (
            f", which is more than the whole card has ({in_words(capacity)}). Freeing memory cannot help: check the "
            "shapes of the last call in the traceback, and give it smaller inputs."
        )
    else:
        text += ". Use a smaller batch or input, and check with `nvidia-smi` that no other process holds memory."
    is_the_error = not title or re.search(_OUT_OF_MEMORY, title.replace(" ", ""))
    text += "" if is_the_error else " The error that ends the log is likely a result of that."
    return Diagnosis(text, evidence.cause_if(r"memory|OOM|ALLOC|dnn|blas|algorithm|engine"), "memory")


def memory(evidence: Evidence) -> Iterator[Diagnosis]:
    title = evidence.failure.title if evidence.failure else ""
    if found := evidence.find(_ON_CHIP):
        text = (
            f"One kernel needs {int(found[1]):,} bytes of shared memory, and this GPU has {int(found[2]):,} for "
            "each block. "
            "That is memory on the chip, so a smaller batch will not help: the kernel needs smaller tiles or "
            "fewer stages."
        )
        cure = (
            " If XLA wrote the kernel, try `XLA_FLAGS=--xla_gpu_enable_triton_gemm=false`."
            if evidence.framework == "jax"
            else ""
        )
        yield Diagnosis(text + cure, evidence.cause_if("shared memory"), "memory")
    elif evidence.find(r"(?:insufficient|outof)sharedmemory|/dev/shm.{0,80}Nospaceleft"):
        text = (
            "The host's shared memory (`/dev/shm`) is full, not the GPU's. Give the container more (`--shm-size`), "
            "or use fewer loader workers."
        )
        yield Diagnosis(text, evidence.cause_if("shared memory|shm|bus error|worker"), "memory")
    if evidence.find(_NO_ROOM_FOR_A_HANDLE) and not evidence.find(r"[Oo]utofmemory|OUT_OF_MEMORY|OOMwhen"):
        text = (
            "The GPU had no memory left when cuBLAS or cuDNN tried to start. Check with `nvidia-smi` whether another "
            "process, such as an earlier run, still holds it, and end that one."
        ) + _GROW.get(evidence.framework or "", "")
        if evidence.framework == "torch":
            text += " If there is none, use a smaller batch."
        yield Diagnosis(text, evidence.cause_if(r"ALLOC|dnn|blas|algorithm"), "memory")
    elif evidence.find(_OUT_OF_MEMORY):
        yield _out_of_memory(evidence, title)


def _nccl_summary(evidence: Evidence) -> Diagnosis:
    for answer in _CUDA_ANSWERS:
        if evidence.find(rf"Cudafailure[0-9]{{0,3}}'{answer.replace(' ', '')}'"):
            text = (
                f'NCCL only passes this on: one of its own calls of CUDA failed with "{answer}". So look at the '
                "driver and at how the processes get their GPUs, before the network or the model."
            )
            return Diagnosis(text, Certainty.GUESS, "echo", "whether the same job runs on one GPU without NCCL")
    text = "This error of NCCL is only a summary. The cause is in the `NCCL WARN` lines of its own log."
    if evidence.find("unhandledsystemerror"):
        text += " It is often the network interface (`NCCL_SOCKET_IFNAME`), or a container's small `/dev/shm`."
    request = "the `NCCL WARN` lines of every node, from a run with `NCCL_DEBUG=INFO`"
    return Diagnosis(text, Certainty.GUESS, "echo", None if evidence.find("[0-9]NCCLWARN") else request)


def collectives(evidence: Evidence) -> Iterator[Diagnosis]:
    if evidence.find("Watchdogcaughtcollectiveoperationtimeout") and not evidence.find(
        "illegalmemory|device-sideassert"
    ):
        text = (
            "A rank waited in a collective until the time limit, so NCCL only reports that another rank never "
            "came. That "
            "one has usually failed earlier, has fewer batches, or is busy with something that the others skip."
        )
        request = "the last lines of each rank's own log, from a run with `TORCH_DISTRIBUTED_DEBUG=DETAIL`"
        yield Diagnosis(text, Certainty.GUESS, "echo", request)
    elif evidence.find("DuplicateGPUdetected"):
        text = (
            "Two ranks use the same GPU, which NCCL refuses. Give each its own, by its local rank, before any "
            "collective."
        )
        yield Diagnosis(text, Certainty.CAUSE, "usage")
    elif evidence.find("NCCL(?:error|operation).{0,200}?(?:unhandled(?:system|cuda)error|internalerror|invalidusage)"):
        yield _nccl_summary(evidence)


def late_error(evidence: Evidence) -> Iterator[Diagnosis]:
    message = evidence.failure.message if evidence.failure else ""
    is_bad_access = evidence.find("CUDA_ERROR_(?:ILLEGAL|MISALIGNED)_ADDRESS")  # TensorFlow logs it, and aborts
    if not is_sticky(message) and not is_bad_access:
        return
    is_assertion = "assert" in message
    what = "A kernel has used an invalid address. " if is_bad_access else ""
    if is_assertion:
        what = "A kernel's own check has failed, most often on an index or a label that is out of range. "
    if re.search(r"(?<!passing)CUDA_LAUNCH_BLOCKING['\"\]]{0,2}=['\"]?1", evidence.paste.packed):
        if is_assertion:
            yield Diagnosis(f"{what}The same batch on the CPU gives a clear message.", Certainty.GUESS, "echo")
        return
    noticer = "the watchdog" if evidence.find("watchdogthread") else "the line that reports it"
    text = (
        f"{what}This error is reported asynchronously: an earlier kernel caused it, and {noticer} has only noticed it."
    )
    request = "the whole output of a run with `CUDA_LAUNCH_BLOCKING=1`, "
    request += "which stops at the kernel at fault" if is_bad_access else "whose traceback names the call at fault"
    yield Diagnosis(text, Certainty.GUESS, "echo", request)


def attention_back_ends(evidence: Evidence) -> Iterator[Diagnosis]:
    if evidence.find(r"Noavailablekernel\.Abortingexecution|Noviablebackendforscaled_dot_product_attention"):
        text = (
            "None of the back ends of `scaled_dot_product_attention` that are turned on accepts these inputs on this "
            "device. The math back end accepts nearly all, so add `SDPBackend.MATH` to those that you allow."
        )
        if evidence.find("kernelnotusedbecause"):
            yield Diagnosis(f"{text} The warnings above the error give each one's reason.", Certainty.CAUSE, "usage")
        else:
            request = "the `UserWarning` lines above the error, which give each back end's reason"
            yield Diagnosis(text, Certainty.GUESS, "usage", request)


def missing_kernel(evidence: Evidence) -> Iterator[Diagnosis]:
    if not evidence.find("Nooperatorfoundfor`?memory_efficient_attention"):
        return
    reasons = {
        r"xFormerswasn'tbuil[dt]withCUDAsupport": (
            "This xFormers was built without CUDA, or for another torch. Install the build for your torch and CUDA."
        ),
        r"attn_bias\.stride\(-2\)%[0-9]!=0": (
            "The rows of the bias must start at multiples of 8 elements. Make it that much wider, and slice it: "
            "`bias[..., :length]`."
        ),
        r"bf16isonlysupportedon": "This GPU is too old for its bfloat16 kernels. Use float16.",
        r"device=cpu\(supported": "The tensors are on the CPU, and its kernels need a GPU.",
    }
    cure = next((text for pattern, text in reasons.items() if evidence.find(pattern)), None)
    general = (
        "It lists its reason for each kernel. `torch.nn.functional.scaled_dot_product_attention` has fewer limits."
    )
    yield Diagnosis(f"xFormers has no kernel for these inputs. {cure or general}", Certainty.CAUSE, "usage")


def handles(evidence: Evidence) -> Iterator[Diagnosis]:
    devices = set(_JOB_DEVICE.findall(evidence.paste.packed))
    for index in sorted({index for job, index in devices if job != "ps" and ("ps", index) in devices})[:1]:
        text = (
            f"A parameter server and a worker both use GPU:{index}. If they are on one machine, the first takes "
            "nearly all "
            "of its memory and cuDNN cannot start in the second. Start the parameter server with "
            "`CUDA_VISIBLE_DEVICES` set to nothing."
        )
        yield Diagnosis(text, Certainty.FAULT)
    cure = f"Check with `nvidia-smi` what holds its memory.{_GROW.get(evidence.framework or '', '')}"
    usage = evidence.find(r"Memoryusage:([0-9]{1,15})bytesfree")
    if usage and int(usage[1]) > _ROOM_FOR_A_HANDLE and evidence.find("[Cc]ouldnotcreatecudnnhandle"):
        text = f"cuDNN could not start although {in_words(int(usage[1]))} were free, so memory is not the cause."
        yield Diagnosis(
            f"{text} It most likely does not match the driver or the other CUDA libraries.", Certainty.GUESS
        )
    elif evidence.find("(?:gpu|cu)solverDnCreate"):
        text = (
            "cuSOLVER could not create its handle. That is no fault of the op: the GPU is full, or the CUDA "
            "libraries do not suit each other or this machine."
        )
        yield Diagnosis(f"{text} {cure}", Certainty.GUESS)
    elif evidence.find("DNNlibraryisnotfound|DNNlibraryinitializationfailed|NoDNNinstreamexecutor") or (
        evidence.find("dnn!=nullptr") and not evidence.find("[Cc]ouldnotcreatecudnnhandle")
    ):
        text = "cuDNN did not start. It is missing, does not match the framework's build, or found the GPU full."
        request = "the lines above the error, from a run with `TF_CPP_MIN_LOG_LEVEL=0`, which say which of these it is"
        yield Diagnosis(f"{text} {cure}", Certainty.GUESS, request=request)
    elif evidence.find("[Cc]ouldnotcreatecudnnhandle|cuDNNfailedtoinitialize|error:CUDNN_STATUS_NOT_INITIALIZED"):
        text = (
            "cuDNN could not create its handle. That is usually no fault of the op: the GPU is full, or cuDNN does "
            "not match the driver or the framework's build."
        )
        yield Diagnosis(f"{text} {cure}", Certainty.GUESS)
    elif evidence.find("[Ff]ailedtocreatecublashandle|CUBLAS_STATUS_NOT_INITIALIZED|withoutBLASsupport|NoBLASsupport"):
        text = (
            "cuBLAS could not create its handle. That is usually no fault of the op: the GPU is full, or an "
            "earlier kernel has failed."
        )
        yield Diagnosis(f"{text} {cure}", Certainty.GUESS)


def refused_call(evidence: Evidence) -> Iterator[Diagnosis]:
    if evidence.failure is not None and "if you passed in a non-contiguous input" in evidence.failure.message:
        text = (
            "cuDNN has no kernel for this call. PyTorch adds the remark about a non-contiguous input to every such "
            "error, and a size is more often the reason: a batch or a length of 65,536 or more, or over 2³¹ elements. "
            "A smaller batch, or `torch.backends.cudnn.flags(enabled=False)` around the call, would tell."
        )
        yield Diagnosis(text, Certainty.GUESS, "limit", is_about_the_op=True)


def plain_error(evidence: Evidence) -> Iterator[Diagnosis]:
    failure = evidence.failure
    is_pythons = failure is not None and re.fullmatch(
        r"(Type|Value|Key|Index|Attribute|Name|FileNotFound)Error", failure.type
    )
    if failure is not None and is_pythons and not is_about_the_gpu(failure):
        text = f"What ends the run is the `{failure.type}`, which does not come from the GPU. Start from its traceback."
        yield Diagnosis(text, Certainty.CAUSE, "usage")
