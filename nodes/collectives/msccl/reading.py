"""Makes a `Schedule` of a file, and refuses what is wrong within one element.

The attributes are those of the parsers in MSCCL and in RCCL. Where the two differ, either form is taken.
"""

from __future__ import annotations

from fabriclab.model.nccl import Protocol
from fabriclab.nodes.collectives.collective import Collective
from fabriclab.nodes.collectives.kinds import (
    ALLGATHER,
    ALLREDUCE,
    ALLTOALL,
    BROADCAST,
    GATHER,
    REDUCE,
    REDUCE_SCATTER,
    SCATTER,
)
from fabriclab.nodes.collectives.msccl.elements import Element, read_elements
from fabriclab.nodes.collectives.msccl.schedule import (
    BUFFER_NAMES,
    NOP,
    SCRATCH,
    STEP_TYPES,
    Place,
    Schedule,
    Step,
    ThreadBlock,
)

# All of these are at or above the limits of MSCCL itself.
_MAX_RANKS = 1024
_MAX_CHANNELS = 128
_MAX_BLOCKS_OF_A_RANK = 256
_MAX_STEPS_OF_A_BLOCK = 4096
_MAX_CHUNKS = 2**15
# These two bound the time that checking takes. The second is for the buffers, and for the sum of all `cnt`.
_MAX_BLOCKS = 2**14
_MAX_CHUNKS_IN_ALL = 2**21

_KINDS = (ALLREDUCE, ALLGATHER, REDUCE_SCATTER, ALLTOALL, BROADCAST, REDUCE, GATHER, SCATTER)
_COLLECTIVES = {each.name: each for each in _KINDS} | {"reducescatter": REDUCE_SCATTER}
_PROTOCOLS = {str(each): each for each in Protocol}
_BUFFERS = {letter: letter for letter in BUFFER_NAMES}
_ATTRIBUTES = {
    "algo": {
        *("name", "coll", "ngpus", "proto", "nchannels", "nchunksperloop", "inplace", "outofplace"),
        *("minBytes", "maxBytes", "nthreads", "nthreadblocks", "maxcount", "redop"),
    },
    "gpu": {"id", "i_chunks", "o_chunks", "s_chunks"},
    "tb": {"id", "send", "recv", "chan"},
    "step": {"s", "type", "srcbuf", "srcoff", "dstbuf", "dstoff", "cnt", "depid", "deps", "hasdep"},
}


def read_schedule(path: str, text: str | bytes) -> tuple[Schedule, list[str]]:
    """Also gives the warnings."""
    algo = read_elements(path, text)
    warnings = _unknown_attributes(algo)
    schedule = _heading(algo)
    if len(algo.children) != schedule.ranks:
        found = len(algo.children)
        raise algo.error("ngpus", f"is {schedule.ranks}, but the file has {found} <gpu>; give each rank one")
    if sum(len(gpu.children) for gpu in algo.children) > _MAX_BLOCKS:
        raise algo.error("tb", f"there are more than the limit of {_MAX_BLOCKS:,}; use fewer instances")
    channels = algo.number("nchannels", 0, _MAX_CHANNELS, _MAX_CHANNELS)
    for rank, gpu in enumerate(_by_id(algo, _MAX_RANKS)):
        numbered = enumerate(_by_id(gpu, _MAX_BLOCKS_OF_A_RANK))
        schedule.blocks.append([_block(schedule, gpu, tb, rank, number, channels) for number, tb in numbered])
    moved = sum(step.count for step in schedule.all_steps())
    if max(moved, schedule.ranks * schedule.chunks) > _MAX_CHUNKS_IN_ALL:
        problem = f"its buffers or its steps have more than the limit of {_MAX_CHUNKS_IN_ALL:,} chunks in all"
        raise algo.error("nchunksperloop", f"{problem}; use fewer")
    return schedule, warnings


def _unknown_attributes(algo: Element) -> list[str]:
    """One warning, for the first of them."""
    warnings: list[str] = []
    elements = [algo]
    for element in elements:
        elements += element.children
        unknown = element.unknown_attributes(_ATTRIBUTES[element.tag])
        if unknown and not warnings:
            warnings.append(str(element.error(f"{unknown[0]:.40}", "is ignored, as MSCCL ignores it")))
    return warnings


def _heading(algo: Element) -> Schedule:
    collective = algo.choice("coll", _COLLECTIVES)
    ranks = algo.number("ngpus", 1, _MAX_RANKS, len(algo.children) or None)
    is_in_place = algo.flag("inplace")
    is_out_of_place = algo.flag("outofplace", default=not is_in_place)
    if not (is_in_place or is_out_of_place):
        raise algo.error("inplace", "is 0, and so is outofplace, so no call could use the file; make one 1")
    min_bytes = algo.number("minBytes", 0, 2**63, 0)
    max_bytes = algo.number("maxBytes", 0, 2**63, 0) or None
    if max_bytes and min_bytes > max_bytes:
        raise algo.error("minBytes", f"{min_bytes} is more than maxBytes; swap them")
    return Schedule(
        path=algo.path,
        line=algo.line,
        collective=collective,
        ranks=ranks,
        protocol=algo.choice("proto", _PROTOCOLS, "simple"),
        chunks=_chunks_of_the_buffer(algo, collective, ranks),
        placings=(False, True) if is_in_place and is_out_of_place else (is_in_place,),
        min_bytes=min_bytes,
        max_bytes=max_bytes,
    )


def _chunks_of_the_buffer(algo: Element, collective: Collective, ranks: int) -> int:
    chunks = algo.number("nchunksperloop", 1, _MAX_CHUNKS)
    if collective in (GATHER, SCATTER):
        # RCCL counts the chunks of one rank's part for these two, and MSCCL's tools those of all parts.
        key = "o_chunks" if collective is GATHER else "i_chunks"
        if any(gpu.number(key, 0, _MAX_CHUNKS) > chunks for gpu in algo.children):
            return chunks * ranks
    if collective.is_chunked and chunks % ranks:
        problem = f"{collective.name} cannot share {chunks} among {ranks} ranks; use a multiple of {ranks}"
        raise algo.error("nchunksperloop", problem)
    return chunks


def _by_id(parent: Element, most: int) -> list[Element]:
    """Its children, whose ids must count from 0 without a gap, in any order."""
    found: dict[int, Element] = {}
    for child in parent.children:
        number = child.number("id", 0, min(len(parent.children), most) - 1)
        if number in found:
            problem = f"the <{child.tag}> on line {found[number].line} is {number} too; number each once"
            raise child.error("id", problem)
        found[number] = child
    return [found[number] for number in sorted(found)]


def _block(
    schedule: Schedule, gpu: Element, tb: Element, rank: int, number: int, channels: int
) -> ThreadBlock:
    sends_to = _peer(tb, "send", rank, schedule.ranks)
    receives_from = _peer(tb, "recv", rank, schedule.ranks)
    has_peer = sends_to is not None or receives_from is not None
    channel = tb.number("chan", 0 if has_peer else -1, _MAX_CHANNELS - 1, 0)
    if has_peer and channel >= channels:
        raise tb.error("chan", f"nchannels is {channels}, so {channel} is never connected; raise nchannels")
    block = ThreadBlock(
        rank=rank,
        number=number,
        line=tb.line,
        sends_to=sends_to,
        receives_from=receives_from,
        channel=channel,
    )
    for element in tb.children:
        block.steps.append(_step(schedule, gpu, block, element))
    return block


def _peer(tb: Element, key: str, rank: int, ranks: int) -> int | None:
    peer = tb.number(key, -1, ranks - 1, -1)
    if peer == rank:
        raise tb.error(key, f"{peer} is its own rank; name another, or use -1 and a step of the type cpy")
    return None if peer < 0 else peer


def _step(schedule: Schedule, gpu: Element, block: ThreadBlock, element: Element) -> Step:
    number = len(block.steps)
    if element.number("s", 0, _MAX_STEPS_OF_A_BLOCK - 1) != number:
        raise element.error("s", f'steps run as they are listed, and count from 0; write s="{number}"')
    if element.attributes.get("type") == "ra":
        raise element.error("type", "'ra' adds residuals that no collective call has; use re, or remove it")
    kind = element.choice("type", STEP_TYPES)
    if kind.sends and block.sends_to is None:
        raise element.error("type", f"{kind.name} sends, but its <tb> has no peer; set send there")
    if kind.receives and block.receives_from is None:
        raise element.error("type", f"{kind.name} receives, but its <tb> has no peer; set recv there")
    count = 0 if kind is NOP else element.number("cnt", 0, _MAX_CHUNKS)
    awaited_block = element.number("depid", -1, _MAX_BLOCKS_OF_A_RANK - 1, -1)
    dependency = None
    if awaited_block >= 0:
        dependency = (awaited_block, element.number("deps", 0, _MAX_STEPS_OF_A_BLOCK - 1))
    return Step(
        rank=block.rank,
        block=block.number,
        number=number,
        line=element.line,
        type=kind,
        # The tools fill in the other two attributes too, at times with a place on the peer.
        source=_place(schedule, gpu, element, "src", count) if kind.reads_source and count else None,
        destination=_place(schedule, gpu, element, "dst", count) if kind.writes and count else None,
        count=count,
        dependency=dependency,
        is_announced=element.flag("hasdep"),
    )


def _place(schedule: Schedule, gpu: Element, step: Element, side: str, count: int) -> Place:
    place = Place(step.choice(f"{side}buf", _BUFFERS), step.number(f"{side}off", 0, _MAX_CHUNKS - 1))
    key = f"{place.buffer}_chunks"
    declared = gpu.number(key, 0, _MAX_CHUNKS)
    # The caller's buffers have the size of the call, whatever the file declares.
    length = declared if place.buffer == SCRATCH else schedule.chunks_in(place.buffer)
    if place.offset + count > length:
        cause = key if place.buffer == SCRATCH else "nchunksperloop"
        problem = f"{place.describe(count)} would pass the end of a buffer of {length}"
        raise step.error(f"{side}off", f"{problem}; lower it or cnt, or raise {cause}")
    # MSCCL does not hold an rrc to the declared size, and its tools leave that step's source out of it.
    if place.offset >= declared and step.attributes["type"] != "rrc":
        problem = f"{place.describe(1)} is not among the {declared} of its <gpu>; raise {key} there"
        raise step.error(f"{side}off", problem)
    return place
