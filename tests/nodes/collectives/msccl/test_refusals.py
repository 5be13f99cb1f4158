"""A bad file, or a job that does not fit it, is refused by its line before anything runs."""

import re

import numpy as np
import pytest

import fabriclab
from fabriclab.nodes.collectives.msccl.checked import MscclFile
from tests.nodes.collectives.msccl.files import DOUBLING, RING, File, direct, edited
from tests.support import fingerprint, run


@pytest.mark.parametrize(
    ("line", "old", "new", "words"),
    [
        (11, "/>", "/", "11: is not well-formed XML"),
        (11, "<step", "step", "11: 'step s=.* stands outside any tag"),
        (11, "<step", "<op", "11: <op> does not belong here"),
        (8, "<algo", '<!DOCTYPE algo [<!ENTITY a "b">]><algo', "8: MSCCL has no DOCTYPE or entities"),
        (8, '"allgather"', '"&other;"', "8: is not well-formed XML: undefined entity"),
        (8, '"allgather"', '"custom"', "8: coll: 'custom' cannot be run; choose from allreduce"),
        (8, '"Simple"', '"LL64"', "8: proto: 'LL64' cannot be run"),
        (8, 'ngpus="4"', 'ngpus="5"', "8: nchunksperloop: allgather cannot share 4 among 5"),
        (8, 'ngpus="4"', 'ngpus="2"', "8: ngpus: is 2, but the file has 4 <gpu>"),
        (8, 'loop="4"', 'loop="4000000000"', "8: nchunksperloop: expected a whole number from 1 to 32768"),
        (8, 'outofplace="1"', 'outofplace="0"', "8: inplace: is 0, and so is outofplace"),
        (8, 'minBytes="0" maxBytes="0"', 'minBytes="9" maxBytes="8"', "8: minBytes: 9 is more"),
        (9, 'id="0"', 'id="1"', "23: id: the <gpu> on line 9 is 1 too"),
        (9, 'o_chunks="4"', 'o_chunks="1"', "15: dstoff: output chunk 1 is not among the 1"),
        (13, 'id="1"', 'id="7"', "13: id: expected a whole number from 0 to 2"),
        (13, 'send="1"', 'send="0"', "13: send: 0 is its own rank"),
        (13, 'send="1"', 'send="4"', "13: send: expected a whole number from -1 to 3"),
        (13, 'send="1"', 'send="-1"', "14: type: s sends, but its <tb> has no peer"),
        (13, 'chan="0"', 'chan="1"', "13: chan: nchannels is 1"),
        (13, 'send="1"', 'send="2"', "17: rank 0, thread block 2 sends to rank 2 on channel 0, as thread"),
        (11, '"cpy"', '"ra"', "11: type: 'ra' adds residuals"),
        (11, '"cpy"', '"copy"', "11: type: 'copy' cannot be run; did you mean 'cpy'"),
        (11, 's="0"', 's="1"', "11: s: steps run as they are listed"),
        (11, 'cnt="1"', "", "11: cnt: is missing"),
        (11, 'dstbuf="o"', 'dstbuf="s"', "11: dstoff: scratch chunk 0 would pass the end .* s_chunks"),
        (11, 'srcoff="0"', 'srcoff="-1"', "11: srcoff: expected a whole number from 0"),
        (20, 'dstoff="2"', 'dstoff="3"', "20: dstoff: output chunks 3-4 would pass the end"),
        (19, "depid=", "dep_id=", "19: dep_id: is not an attribute; did you mean 'depid'"),
        (19, 'cnt="2"', 'cnt="1"', "19: .* sends 1 chunk, but its receive on line 48 takes 2"),
        (15, '"r"', '"nop"', "28: .* has no matching receive"),
        (14, '"s"', '"nop"', "29: .* has no matching send"),
        (19, 'depid="1"', 'depid="3"', "19: .* waits for thread block 3, which that rank lacks"),
        (19, 'deps="1"', 'deps="2"', "19: .* waits for step 2 of thread block 1, which has 2 steps"),
        (15, 'hasdep="1"', 'hasdep="0"', '19: .* could hang; write hasdep="1" on line 15'),
        (11, 'depid="-1" deps="-1"', 'depid="2" deps="0"', "11: .* a nop, whose end MSCCL never announces"),
        (14, 'depid="-1" deps="-1"', 'depid="1" deps="1"', "14: .* deadlock: it waits for line 15"),
    ],
)
def test_a_bad_file(line, old, new, words, tmp_path):
    algo = edited(tmp_path, DOUBLING, line, old, new)
    with pytest.raises(fabriclab.ConfigError, match=f"^{re.escape(str(algo))}:{words}"):
        run(algo=algo)


def swap(kinds):
    file = File("allgather", 2, 2, inplace=1)
    for rank in (0, 1):
        for kind in kinds:
            file.add(rank, kind, "i0", f"o{1 - rank}", to=1 - rank, of=1 - rank)
    return file.text()


def test_ranks_that_both_receive_first_are_a_deadlock():
    with pytest.raises(fabriclab.ConfigError, match=r"a.xml:4: .* line 11 \(rank 1\), then for line 10"):
        MscclFile("a.xml", swap("rs"))


def test_more_sends_than_a_connection_holds_are_a_warning():
    assert not MscclFile("a.xml", swap("s" * 8 + "r" * 8)).warnings
    assert "would hang on a GPU" in MscclFile("a.xml", swap("s" * 9 + "r" * 9)).warnings[0]


def test_a_step_may_not_overwrite_part_of_its_source():
    file = File("allreduce", 1, 3, inplace=1)
    file.add(0, "cpy", "i0", "o1", cnt=2)
    with pytest.raises(fabriclab.ConfigError, match=r"a\.xml:4: .* overlap in part"):
        MscclFile("a.xml", file.text())


@pytest.mark.parametrize(
    ("attribute", "warnings"), [('author="me"', 1), ('maxcount="1" nthreadblocks="3"', 0)]
)
def test_an_attribute_without_effect(attribute, warnings):
    text = RING.read_text().replace("<algo", f"<algo {attribute}")
    assert len(MscclFile("a.xml", text).warnings) == warnings


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(encoding, tmp_path):
    algo = tmp_path / "RING.XML"
    heading = f'<?xml version="1.0" encoding="{encoding[:6].strip("-")}"?>\n'
    algo.write_text(heading + RING.read_text(), encoding=encoding, newline="\r\n")
    one, other = (run(algo=each, size=64, workers=0) for each in (algo, RING))
    assert fingerprint(one)[1:] == fingerprint(other)[1:]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"ranks": 5}, "xml:8: ngpus: the file is for 4 ranks, and not for 5; give the job 4"),
        ({"xpus": 3}, "xml:8: ngpus: .* has 3 xPUs; raise shape.xpus"),
        ({"collective": "allgather"}, "xml:8: coll: the file has allreduce, and no allgather"),
        ({"workload": "moe"}, "xml:8: coll: the file has allreduce, and no dispatch"),
        ({"workload": "llm"}, "cannot force the engines or a file"),
        ({"fidelity": "flow"}, "an MSCCL file needs frames"),
    ],
)
def test_a_job_that_does_not_fit(options, words):
    with pytest.raises(fabriclab.ConfigError, match=words):
        run(algo=RING, **options)


def test_another_root_than_the_files(tmp_path):
    algo = direct("broadcast", 3, root=2).save(tmp_path)

    async def main(xpu):
        await xpu.broadcast(np.ones(2), algo=algo)

    for options in ({"algo": algo, "root": 0}, {"program": main, "ranks": 3}):
        with pytest.raises(fabriclab.ConfigError, match="make rank 2 the root, and not rank 0"):
            run(**options, workers=0)
