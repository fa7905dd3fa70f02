"""Running an ONNX file: as it is, with inner values as further outputs, or a layer at a time."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from twinlens.errors import InputError, first_line
from twinlens.lens.backends.infer import gap
from twinlens.lens.backends.model_files import ModelFile
from twinlens.lens.backends.onnx.graph import CACHE_SWITCH, Graph
from twinlens.support.extras import require
from twinlens.support.memory import is_out_of_memory

Values = dict[str, np.ndarray]
_ROUNDING = 1e-5
"""How far an output's rows may move, as a share of their length, for one run to serve."""


class Sessions:
    def __init__(self, name: str, file: ModelFile) -> None:
        self._runtime = require("onnxruntime", "onnx", name)
        self._path = file.path
        self._external = file.size > file.path.stat().st_size
        self._plain: Any = None
        self._tapped: Any = None
        self._parts: dict[tuple[str, ...], Any] = {}
        self._taps: Sequence[str] = ()
        self._cuts: Sequence[str] = ()
        self._one_run_serves = False
        self.inputs = {each.name: each for each in self._as_it_is().get_inputs()}
        self.outputs: list[str] = [each.name for each in self._as_it_is().get_outputs()]
        self.main_input = "input_ids" if "input_ids" in self.inputs else next(iter(self.inputs))

    @cached_property
    def graph(self) -> Graph:
        return Graph(self._path)

    def fixed(self, axis: int) -> int | None:
        """The one size of the main input that it was exported for, if any."""
        size = self.inputs[self.main_input].shape[axis : axis + 1]
        return size[0] if size and isinstance(size[0], int) and size[0] > 0 else None

    def release(self) -> None:
        self._plain, self._tapped, self._parts = None, None, {}

    # Loading

    def _as_it_is(self) -> Any:
        if self._plain is None:
            if self._one_run_serves:
                self._tapped = None
            try:
                self._plain = self._open(self._path, self._options())
            except RuntimeError as error:
                if is_out_of_memory(error):
                    raise
                raise InputError(
                    f"{self._path} is damaged, or is not ONNX. Export or download it again, with "
                    f"any file of weights beside it. ({error})"
                ) from None
        return self._plain

    def _with_taps(self) -> Any:
        if self._tapped is None:
            if self._one_run_serves:
                self._plain = None
            model = self.graph.with_outputs(self._taps)
            self._tapped = self._open_copy(model, alone=self._one_run_serves)
        return self._tapped

    def _options(self) -> Any:
        options = self._runtime.SessionOptions()
        options.log_severity_level = 4
        # Its threads would go on spinning while the other subject runs.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        return options

    def _open_copy(self, model: Any, *, alone: bool) -> Any:
        """Weights in files of their own are mapped into memory, so sessions can share them."""
        options = self._options()
        if self._external:
            options.add_session_config_entry(
                "session.model_external_initializers_file_folder_path",
                str(self.graph.locate_weights(model)),
            )
            if not alone:
                options.add_session_config_entry("session.disable_prepacking", "1")
            return self._open(model.SerializeToString(), options)
        with TemporaryDirectory() as temporary:  # a session keeps any bytes that it is made from
            path = Path(temporary, "model.onnx")
            path.write_bytes(model.SerializeToString())
            return self._open(path, options)

    def open_part(self, model: Any, result: str, given: Values) -> Any:
        """A session that makes one value of a loaded model from others, of any shape."""
        part = self.graph.part(model, [result], given)
        declared = {each.name: each for each in part.graph.input}  # the last is of any shape
        del part.graph.input[:]
        part.graph.input.extend(declared.values())
        return self._open_copy(part, alone=False)

    def _open(self, model: Path | bytes, options: Any) -> Any:
        try:
            return self._runtime.InferenceSession(model, options, ["CPUExecutionProvider"])
        except MemoryError:
            raise
        except Exception as error:  # its own errors share no class
            raise RuntimeError(first_line(error)) from None

    # Running

    def tap(self, values: Sequence[str], usual: Values, feed: Values) -> Values:
        """Make these inner values readable, and give them for this batch. Reading a value can stop
        a fusion. So outputs come from the same run only if here they are the `usual` ones."""
        self._taps, self._one_run_serves = values, True
        self.release()
        try:
            found = self._run(self._with_taps(), [*values, *usual], feed)
        except RuntimeError:
            self._one_run_serves = False
            self.release()
            raise
        if any(_moved(found[name], x) for name, x in usual.items()):
            self._one_run_serves = False
            self.release()
        return {name: found[name] for name in values}

    def run(self, values: Sequence[str], feed: Values, *, as_it_is: bool = False) -> Values:
        if self._one_run_serves and not as_it_is:
            return self._run(self._with_taps(), values, feed)
        outputs = [name for name in values if name in self.outputs]
        inner = [name for name in values if name not in self.outputs]
        found = self._run(self._with_taps(), inner, feed) if inner else {}
        return found | (self._run(self._as_it_is(), outputs, feed) if outputs else {})

    def run_in_parts(
        self,
        cuts: Sequence[str],
        outputs: Sequence[str],
        feed: Values,
        change: Callable[[str, np.ndarray], np.ndarray],
    ) -> Values:
        """The graph is cut at these values, in forward order, and each goes on as it is changed."""
        if cuts != self._cuts:
            self._cuts, self._parts = cuts, {}
        found: Values = {}
        model = None
        rest = tuple(name for name in outputs if name not in cuts)
        for names in filter(None, [*((value,) for value in cuts), rest]):
            if names not in self._parts:
                model = model or self.graph.load()
                part = self.graph.part(model, names, found)
                self._parts[names] = self._open_copy(part, alone=False)
            for name, x in self._run(self._parts[names], names, feed | found).items():
                found[name] = change(name, x)
        return found

    def _run(self, session: Any, names: Sequence[str], feed: Values) -> Values:
        """A graph that was exported for one size of batch is given that many examples at a time."""
        names = list(dict.fromkeys(names))
        count, size = len(feed[self.main_input]), self.fixed(0)
        feed = {each.name: feed[each.name] for each in session.get_inputs()}
        if size is None:
            return _run_once(session, names, feed)
        parts = []
        for start in range(0, count, size):
            rows = np.arange(start, start + size) % count
            some = {n: x[rows] if x.ndim and n != CACHE_SWITCH else x for n, x in feed.items()}
            parts.append(_run_once(session, names, some))
        joined = {}
        for name in names:
            own = [part[name] for part in parts]
            by_example = np.shape(own[0])[:1] == (size,)
            joined[name] = np.concatenate(own)[:count] if by_example else own[0]
        return joined


def _run_once(session: Any, names: Sequence[str], feed: Mapping[str, np.ndarray]) -> Values:
    try:
        return dict(zip(names, session.run(names, feed), strict=True))
    except Exception as error:  # its own errors share no class
        raise RuntimeError(first_line(error)) from None


def is_float(x: Any) -> bool:
    """An output may also be a sequence or a map."""
    return isinstance(x, np.ndarray) and x.dtype.kind == "f"


def _moved(x: Any, usual: Any) -> bool:
    if not is_float(usual):
        return False
    x, usual = (np.atleast_2d(each).astype(np.float32, copy=False) for each in (x, usual))
    return gap(x, usual) > _ROUNDING or bool((np.isfinite(x) != np.isfinite(usual)).any())
