"""Vela's verdict on files. Run as a script, it prints one for each file named after the target."""

import json
import os
import pathlib
import re
import subprocess
import sys
import tempfile

CONFIGURATIONS = {"ethos-u55": "ethos-u55-128", "ethos-u85": "ethos-u85-256"}


def complaints(paths, target):
    """For each file, "" if all of it goes to the NPU, and otherwise what Vela said."""
    command = [sys.executable, "-P", __file__, target, *map(str, paths)]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def _compile(main, path, target):
    """In a fork, because Vela is slow to import and can crash."""
    with tempfile.TemporaryDirectory() as folder:
        log = pathlib.Path(folder, "log")
        if (child := os.fork()) == 0:
            status = 1
            try:
                file = os.open(log, os.O_WRONLY | os.O_CREAT)
                os.dup2(file, 1)
                os.dup2(file, 2)
                options = ["--accelerator-config", CONFIGURATIONS[target], "--output-dir", folder]
                status = main([path, *options])
            except Exception as error:
                print(error)
            finally:
                sys.stdout.flush()
                os._exit(status)
        status, said = os.waitpid(child, 0)[1], log.read_text()
        if status == 0 and _is_one_npu_program(*pathlib.Path(folder).glob("*_vela.*")):
            return ""
    return " ".join(
        [
            f"Status {status}.",
            *re.findall(r"(?!.*a default of).*(?:rror|arning|Reason|CPU op).*", said),
        ]
    )


def _is_one_npu_program(output):
    """By the compiled file: Vela's own count can take the U85's GATHER for a CPU operator."""
    if output.suffix != ".tflite":  # Nothing of a .tosa file can stay on the CPU.
        return True
    model = Model.GetRootAs(output.read_bytes())
    graph = model.Subgraphs(0)
    used = {graph.Operators(i).OpcodeIndex() for i in range(graph.OperatorsLength())}
    return all(model.OperatorCodes(i).CustomCode() == b"ethos-u" for i in used)


if __name__ == "__main__":
    from ethosu.vela.tflite.Model import Model
    from ethosu.vela.vela import main

    print(json.dumps([_compile(main, path, sys.argv[1]) for path in sys.argv[2:]]))
