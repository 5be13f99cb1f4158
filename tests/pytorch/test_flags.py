"""torchrun's command lines, as far as they can be checked without starting a rank."""

import importlib.util
import re
import time
from types import SimpleNamespace

import click
import pytest

import fabriclab
from fabriclab.api.listener import PYTHON
from fabriclab.api.running import plan_run
from fabriclab.cli.commands import run
from fabriclab.cli.commands.torchrun import torchrun
from fabriclab.nodes.script.environment import environment_of
from tests.support import ROOT, write

EXAMPLE = str(ROOT / "examples/transformer.py")
TWO_SERVERS_ON_ONE_NETWORK = """
profile: rocev2
shape: {kind: rail, xpus: 8, xpus_per_host: 4}
"""


@pytest.fixture(autouse=True)
def as_if_with_torch(monkeypatch, tmp_path):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *rest: name == "torch" or find(name, *rest))
    monkeypatch.chdir(tmp_path)
    write(tmp_path, "rail.yaml", TWO_SERVERS_ON_ONE_NETWORK)


@pytest.fixture
def planned(monkeypatch):
    """Gives the job that a command line would run."""

    def plan(line, *arguments):
        jobs = []
        monkeypatch.setattr(run, "run_and_show", lambda planned, _: jobs.extend(planned.run.job_set.jobs))
        torchrun.main([*line.split(), EXAMPLE, *arguments], standalone_mode=False)
        return jobs[0]

    return plan


def test_flags_are_taken_in_both_spellings_and_cut_short_but_not_after_the_script(planned):
    job = planned("--nproc 2 plain --master_port=29501 --max-r 1 --rdzv_i a -r3 -t 0:1", "--nproc", "-m")
    launcher = job.program.launcher
    assert (job.ranks, job.program.max_restarts, job.program.args) == (2, 1, ["--nproc", "-m"])
    assert (launcher.master_port, launcher.rdzv_id, launcher.redirects, launcher.tee) == (
        29501,
        "a",
        "3",
        "0:1",
    )
    with pytest.raises(click.UsageError, match="--master could be --master-addr or --master-port"):
        planned("plain --master 1")


def test_our_own_flags_may_have_underscores_too(planned):
    assert planned("plain --max_restarts 1 --restart_time 2us").program.restart_time == 2_000_000


def test_a_run_starts_at_todays_date_and_records_that(planned):
    program = planned("plain").program
    assert program.epoch == pytest.approx(time.time(), abs=100)
    assert planned(f"plain --start-date={program.options()['start_date']}").program.epoch == program.epoch
    assert planned("plain --start-date=1971-01-01T02:00+01:00").program.epoch == 365 * 86400 + 3600


def test_a_line_of_torchrun_that_lacks_the_topology_is_told_so(planned):
    with pytest.raises(click.UsageError, match="TOPOLOGY goes before the script"):
        planned("--standalone --nproc 2", "--lr", "1")


def test_variables_stand_for_flags_that_are_left_out(planned, monkeypatch):
    for name, value in {"NPROC_PER_NODE": "2", "ROLE": "a", "VIRTUAL_LOCAL_RANK": "1", "MODULE": "0"}.items():
        monkeypatch.setenv(f"PET_{name}", value)
    job = planned("plain --role b")
    assert (job.ranks, job.program.launcher.role, job.program.launcher.virtual_local_rank) == (2, "b", True)
    assert planned("plain --ranks 3").ranks == 3
    monkeypatch.setenv("PET_NNODES", "many")
    with pytest.raises(fabriclab.ConfigError, match=r"^PET_NNODES: "):
        planned("plain")
    monkeypatch.setenv("PET_NODE_RANK", "first")
    with pytest.raises(click.BadParameter) as caught:
        planned("plain")
    assert "PET_NODE_RANK" in caught.value.format_message()


def test_flags_without_a_meaning_get_a_note_and_change_nothing(planned, capsys):
    # Without a date, each job's calendar starts at the second in which it was planned.
    line = "plain --start-date 2025-01-01"
    job = planned(
        f"{line} --standalone --node_rank 1 --rdzv-endpoint elsewhere.invalid:1 --run-path --no-python"
    )
    (note,) = capsys.readouterr().err.splitlines()
    assert note.startswith("note: ignoring --rdzv-endpoint, --node-rank, since")
    assert job == planned(line)


@pytest.mark.parametrize(
    ("line", "xpus", "nodes", "are_servers"),
    [
        ("dgx-h100 --nnodes 2 --nproc-per-node 8", range(16), 2, True),
        ("dgx-h100 --nnodes 2 --nproc-per-node 2", [0, 1, 8, 9], 2, True),
        ("dgx-h100 --nproc-per-node 9", range(9), None, True),
        ("dgx-h100 --nnodes 1:1 --nproc-per-node gpu", range(8), 1, True),
        ("dgx-h100 --nnodes 1:9 --nproc-per-node 1", [0, 8], "1:2", True),
        ("dgx-h100 --nnodes 1:9 --spare-servers 1 --nproc-per-node xpu", range(8), 1, True),
        ("rail.yaml --nnodes 2 --nproc-per-node 2", [0, 1, 4, 5], 2, True),
        ("rail.yaml --nproc-per-node 6", range(6), None, True),
        ("rail.yaml --nnodes 4 --nproc-per-node 2", range(8), 4, False),
        ("rail.yaml --nnodes 1 --ranks 8", range(8), 1, False),
        ("upn512 --nnodes 2:9 --nproc-per-node 3", range(6), 2, False),
        ("upn512 --nnodes 1:9 --nproc-per-node 2 --spares 2", range(6), "1:3", False),
        ("upn512 --nnodes 2:5 --nproc-per-node auto", range(8), "2:4", False),
    ],
)
def test_nodes_are_placed_and_a_run_folder_would_place_them_alike(planned, line, xpus, nodes, are_servers):
    job = planned(line)
    assert list(job.members) == list(xpus) and job.program.nodes.are_servers == are_servers
    kept = job.program.options() | {"script": EXAMPLE, "ranks": job.ranks, "spares": job.spares}
    assert kept.get("nnodes") == nodes
    assert plan_run(line.split()[0], kept, PYTHON, usual_workers=0).run.job_set.jobs == [job]


@pytest.mark.parametrize(
    ("line", "told"),
    [
        ("upn512 --nproc-per-node=9", "--nproc-per-node: "),
        ("upn512 --nproc-per-node=3 --nnodes=3:4", "--nproc-per-node: 3 x 3 ranks do not fit 8"),
        ("upn512 --nproc-per-node=2 --ranks=2", "--nproc-per-node and --ranks"),
        ("upn512 --nnodes=3", "--nnodes: 8 ranks do not make 3 equal nodes"),
        ("upn512 --nnodes=2:1", "--nnodes: .*write 1:2"),
        ("dgx-h100 --nnodes=3", "--nnodes: a node is a server"),
        ("dgx-h100 --nnodes=1 --nproc-per-node=9", "--nnodes: 9 ranks do not fit a server"),
        ("plain --no-python", "--no-python: "),
        ("plain --tee=4", "--tee: "),
        ("plain --local-ranks-filter=a", "--local-ranks-filter: "),
        ("plain --duplicate-stderr-filters=a --tee=1", "--duplicate-stderr-filters: .*--tee"),
        ("plain --log-dir=rail.yaml/logs", "--log-dir: .*rail.yaml is not a folder"),
        ("plain --master-port=65536", "--master-port: "),
        ("plain --restart-time=30 --max-restarts=1", "--restart-time: 30 has no unit"),
        ("plain --restart-time=30s", "--restart-time: .*--max-restarts"),
        ("plain --max-restarts=-1", "--max-restarts: "),
        ("plain --compute-rate=100", "--compute-rate: "),
        ("plain --start-date=today", "--start-date: 'today' is not a date"),
        ("plain --start-date=9999-01-01", "--start-date: .* to 2199"),
        ("plain --start-date=2025-01-01 --host-clock", "--start-date: --host-clock"),
        ("plain --algo=fast", "--algo: "),
        ("plain --param=a=1", "--param: "),
        ("plain -m", "-m: "),
    ],
)
def test_bad_input_is_refused_by_name(planned, line, told):
    with pytest.raises(fabriclab.ConfigError, match=f"^{told}"):
        planned(line)


@pytest.mark.parametrize("page", ["pytorch.md", "pytorch-launch.md"])
def test_the_manuals_commands_are_taken(page, monkeypatch):
    """Other tests run their examples, with fewer ranks and steps."""
    lines = re.findall(r"(?m)^fabriclab torchrun (.*)", (ROOT / "docs" / page).read_text())
    runs = []
    monkeypatch.setattr(run, "run_and_show", lambda planned, _: runs.append(planned))
    monkeypatch.chdir(ROOT)
    for line in lines:
        torchrun.main(line.split(), standalone_mode=False)
    assert len(runs) == len(lines) > 0


@pytest.mark.torch
def test_every_flag_of_torchrun_is_known(planned):
    from torch.distributed.run import get_args_parser

    for action in get_args_parser()._actions:
        for flag in set(action.option_strings) - {"-h", "--help"}:
            value = [] if action.nargs == 0 else [(action.choices or ["1"])[0]]
            context = torchrun.make_context("torchrun", ["plain", flag, *value, EXAMPLE])
            assert context.params["script"] == EXAMPLE
            assert context.get_parameter_source(action.dest) is click.core.ParameterSource.COMMANDLINE


def test_servers_of_unequal_sizes_show_in_the_ranks_variables(planned):
    program = planned("rail.yaml --nproc-per-node 3").program
    fabric = SimpleNamespace(server_of=[0, 0, 1, 1])
    services = SimpleNamespace(context=SimpleNamespace(fabric=fabric))
    keys = "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE"
    for rank, expected in enumerate(["0202", "1202", "0112"]):
        xpu = SimpleNamespace(rank=rank, size=3, _members=[0, 1, 2], _services=services)
        variables = environment_of(program, xpu, restarts=0, error_file=ROOT)
        assert "".join(variables[key] for key in keys) == expected
