"""The forms in which people paste a log, and how the tests read one."""

import io
import json

from minrepro.frameworks import framework_named
from minrepro.logs.paste import read_text
from minrepro.logs.reader import read_log
from minrepro.logs.script import whole_script

BAR = "epoch 3:  41%|████      | 369/900 [00:12<00:17, 30.1it/s]"


def each_line(change):
    return lambda text: "\n".join(map(change, text.split("\n")))


def wrapped(width):
    return each_line(lambda line: "\n".join(line[i : i + width].ljust(width) for i in range(0, len(line), width)))


FORMS = {
    "clean": str,
    "fenced and quoted": lambda text: each_line("> {}".format)(f"It fails:\n```text\n{text}\n```\nAny idea?"),
    "wrapped at 80": wrapped(80),
    "wrapped at 47": wrapped(47),
    "padded": each_line(lambda line: line.ljust(200)),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-le"),
    "coloured": each_line("\x1b[1;31m{}\x1b[0m".format),
    "progress bars": each_line(lambda line: f"\r{BAR}\r{BAR}{line}"),
    "two ranks": each_line("[rank0]: {0}\n[rank1]: {0}".format),
    "srun": each_line(" 3: {}".format),
    "compose": each_line("trainer   | {}".format),
    "kubectl": each_line("[pod/job-7x/main] {}".format),
    "jenkins": each_line("[2026-03-01T10:00:00.123Z] {}".format),
    "gutter": each_line("│ {}".format),
    "logger": each_line("2026-03-01 10:00:00,123 - trainer - ERROR - {}".format),
    "escaped": json.dumps,
}


def log_of(text):
    return read_log(read_text(io.BytesIO(text if isinstance(text, bytes) else text.encode()), "log"))


def described(text):
    return json.loads(json.dumps([operation.facts for operation in log_of(text).operations]))


def source_of(log, wanted=None):
    name = log.framework_for_scripts(wanted)
    return whole_script(framework_named(name), [each for each in log.operations if name in each.frameworks]).source
