"""The control socket. It has a thread of its own, so it answers while a job runs or is stalled."""

from __future__ import annotations

import math
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import assert_never

import msgspec
import zmq

from fabriclab.core.errors import ConfigError
from fabriclab.orchestrator.cluster import messages
from fabriclab.orchestrator.cluster.authorization import NotAllowed, admit, require_role
from fabriclab.orchestrator.cluster.cluster import Cluster
from fabriclab.orchestrator.cluster.disclosure import job_for, may_see_code, observed_for
from fabriclab.orchestrator.cluster.live_faults import read_live
from fabriclab.orchestrator.cluster.messages import (
    MAX_REQUEST_BYTES,
    ControlReply,
    ControlRequest,
    JobView,
    Question,
    Submit,
)
from fabriclab.orchestrator.cluster.status import status_of
from fabriclab.orchestrator.files.access import only_bundled_files
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.jobs.descriptions import describe_run
from fabriclab.runtime.ipc.auth import CurveAuthenticator
from fabriclab.runtime.ipc.handshake import Versioned, own_version
from fabriclab.runtime.ipc.keys import CLIENT_ROLES

# Past this, ZeroMQ hangs up without reading the message, and without a word to us.
_MAX_READ_BYTES = 16 * MAX_REQUEST_BYTES
_MAX_QUEUED_MESSAGES = 8
_SECONDS_FOR_A_CALL = 3
_SECONDS_TO_OBSERVE = 20


class ControlServer:
    def __init__(self, authenticator: CurveAuthenticator, address: str, cluster: Cluster, name: str) -> None:
        self._cluster = cluster
        self._name = name
        # The version is kept, since looking it up takes longer than most answers do.
        self._version = own_version()
        self._socket = authenticator.context.socket(zmq.ROUTER)
        self._socket.sndhwm = _MAX_QUEUED_MESSAGES
        self._socket.rcvhwm = _MAX_QUEUED_MESSAGES
        self.port = authenticator.listen(self._socket, address, CLIENT_ROLES, _MAX_READ_BYTES)

    def open(self) -> None:
        threading.Thread(target=self._serve, name="control", daemon=True).start()

    def _serve(self) -> None:
        while True:
            client, *parts = self._socket.recv_multipart(copy=False)
            # The authenticator has put the role of the client's key there.
            role = str(parts[0].get("User-Id"))
            # A request has one part. Any other is treated as empty, and so is refused.
            reply = self._reply_to(role, parts[0].buffer if len(parts) == 1 else b"")
            self._socket.send_multipart([client.bytes, msgspec.msgpack.encode(reply)])
            # Both can be large, and would otherwise be held until the next request.
            del parts, reply
            if self._cluster.should_stop:
                self._cluster.wake()

    def _reply_to(self, role: str, raw: memoryview | bytes) -> ControlReply:
        event_log = self._cluster.event_log
        try:
            question = self._read(raw)
        except (msgspec.DecodeError, ConfigError, RecursionError, UnicodeError) as error:
            event_log.complain(f"dropped a request from the {role}: {error}")
            return ControlReply(str(error), refused=True)
        try:
            require_role(role, question)
            # Within this, any attempt to read a file that the client names is refused.
            with only_bundled_files():
                answer = self._answer(role, question)
            return ControlReply(body=msgspec.Raw(msgspec.msgpack.encode(answer)))
        except ConfigError as error:
            if isinstance(error, NotAllowed):
                event_log.complain(f"refused: {error}")
            return ControlReply(str(error), refused=True)
        except Exception as error:
            # The traceback could quote the request.
            problem = f"could not answer the {role}"
            event_log.complain(f"{problem}: {traceback.format_exc(-2)}", f"{problem}: {type(error).__name__}")
            return ControlReply(f"the cluster could not answer: {type(error).__name__}; its log has more")

    def _read(self, raw: memoryview | bytes) -> Question:
        if len(raw) > MAX_REQUEST_BYTES:
            raise ConfigError(f"it has {len(raw):,} bytes, and the limit is {MAX_REQUEST_BYTES // 2**20} MiB")
        if (version := msgspec.msgpack.decode(raw, type=Versioned).fabriclab) != self._version:
            raise ConfigError(
                f"the client is fabriclab {version:.40}, and the cluster {self._version}; use one version"
            )
        return msgspec.msgpack.decode(raw, type=ControlRequest).question

    def _answer(self, role: str, question: Question) -> object:
        cluster = self._cluster
        match question:
            case messages.GetStatus():
                return status_of(cluster, self._name, role)
            case messages.GetObservation():
                try:
                    seen = cluster.call_soon(cluster.observed).result(_SECONDS_TO_OBSERVE)
                except TimeoutError:
                    raise ConfigError("the cluster's clock is standing; status says for whom") from None
                return observed_for(role, seen)
            case messages.GetTopology():
                topology = cluster.topology
                controller = topology.controller if may_see_code(role) else None
                laid_over = cluster.firmware.laid_over
                return messages.ClusterTopology(
                    topology.name,
                    laid_over(topology.written),
                    laid_over(topology.above_profile()),
                    controller,
                )
            case messages.GetLogs(after):
                return cluster.event_log.after(after, role)
            case messages.GetJob(number, whole):
                view = cluster.jobs.view_of(number)
                if whole:
                    return job_for(role, view)
                return JobView(view.number, view.state, steps=view.steps, time=view.time)
            case Submit():
                return self._admit(role, question)
            case messages.Cancel(number):
                return cluster.jobs.cancel(number).view.number
            case messages.Inject(written, seconds):
                if seconds is not None and not 0 < seconds < math.inf:
                    raise ConfigError("--wall: must be longer than 0")
                live = read_live(Document.of(written, "fault"), cluster.topology, seconds)
                return self._call_or_queue(partial(cluster.inject, live), str(live.fault))
            case messages.ClearFaults():
                return self._call_or_queue(cluster.clear_faults, "--clear")
            case messages.Down():
                cluster.should_stop = True
                return None
            case _:
                assert_never(question)

    def _call_or_queue(self, action: Callable[[], str], what: str) -> str:
        """Has the main thread do `action`. If the clock is stalled, the client is told that it is queued."""

        def log_refusal(done: Future[str]) -> None:
            if error := done.exception():
                self._cluster.event_log.write("refused", f"{what}, which was queued: {error}")

        call = self._cluster.call_soon(action)
        try:
            return call.result(_SECONDS_FOR_A_CALL)
        except TimeoutError:
            call.add_done_callback(log_refusal)
            return "queued, until the clock moves again; logs will say what came of it"

    def _admit(self, role: str, submitted: Submit) -> int:
        cluster = self._cluster
        submitted, topology = admit(role, submitted, cluster.topology)
        what = describe_run(submitted.job_set, topology)
        if submitted.drill:
            drill_name, _ = submitted.drill
            what = f"{drill_name:.80}: {what}"
        number = cluster.jobs.add(submitted, what).view.number
        cluster.event_log.write("submitted", f"by the {role}", job=number)
        cluster.wake()
        return number
