"""Finds a PyTorch script on this machine, and checks that it can be run here."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import re
from pathlib import Path

from fabriclab.core.errors import ConfigError
from fabriclab.model.job import SourceFile
from fabriclab.model.job_options import JobOptions, is_algorithm_file
from fabriclab.model.wiring import Wiring
from fabriclab.nodes.collectives.kinds import ALLREDUCE
from fabriclab.nodes.job_kinds.reader import OptionReader
from fabriclab.nodes.script.program import ScriptProgram
from fabriclab.orchestrator.files.python_source import read_python
from fabriclab.orchestrator.jobs.nodes import read_nodes
from fabriclab.orchestrator.jobs.script_logs import require_log_dir


def read_script(
    options: JobOptions, given: OptionReader, wiring: Wiring, members: list[int]
) -> ScriptProgram:
    if options.get("params"):
        raise given.error("params", "a script has arguments instead; put them after its name")
    if is_algorithm_file(options.get("algo")):
        raise given.error("algo", "a script takes only the built-in algorithms; name one, such as ring")
    # Every algorithm has an allreduce, so this checks only its name and that it can run on the job's xPUs.
    algo = given.built_in_algorithm(ALLREDUCE) if given.has_option("algo") else None
    if importlib.util.find_spec("torch") is None:
        raise ConfigError(
            "PyTorch is not installed; add it with pip install 'fabriclab[torch]', "
            "or take conda-forge's pytorch-cpu, which is far smaller"
        )
    file = None
    if given.has_option("script"):
        path = Path(str(options["script"]))
        source, _, _ = read_python(path)
        file = SourceFile(str(path.absolute()), source)
    else:
        given.option("module", lambda name: _require_module(str(name or "")), None)
    given.option("log_dir", require_log_dir, None)
    return ScriptProgram.from_options(given, file=file, algo=algo, nodes=read_nodes(given, wiring, members))


def _require_module(name: str) -> None:
    """Only its top level is looked for, since looking further would run the package's code here."""
    if not re.fullmatch(r"[\w-]+(\.[\w-]+)*", name) or name.endswith(".py"):
        raise ConfigError(f"'{name}' is not a module's name; write it like package.train")
    top = name.partition(".")[0]
    is_in_this_folder = importlib.machinery.PathFinder.find_spec(top, [str(Path.cwd())])
    if not is_in_this_folder and not importlib.util.find_spec(top):
        raise ConfigError(f"there is no module '{top}'; run it from the folder that has it, or install it")
