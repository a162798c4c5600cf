"""Creates an attempt's files, and keeps an eye on its log."""

import contextlib
import errno
import os
from pathlib import Path

from isorun.files.use import begin_log
from isorun.model.errors import describe_os_error
from isorun.model.messages import StartAttempt
from isorun.model.outcome import AttemptWarning
from isorun.worker.trainers import HAS_STOPPED

LOG_TAIL_BYTES = 256 << 10

# These errors come from a bad path in one run, so only that run fails. Any other, such as a full disk, would hit the
# next run too, and counts as a fault of the node.
_BAD_PATH = (
    errno.ENAMETOOLONG,
    errno.ENOTDIR,
    errno.EISDIR,
    errno.EEXIST,
    errno.ELOOP,
    errno.EINVAL,
    errno.EILSEQ,
    errno.ENOENT,
)


class RunCannotStart(Exception):
    """One run cannot start, for a reason that does not affect other runs."""


class AttemptFiles:
    """An attempt's log, and the other files that the node creates for it."""

    def __init__(self, order: StartAttempt) -> None:
        self._paths = paths = order.files
        self._was_erased = False
        self._log_start = b""
        os.makedirs(os.path.dirname(paths.log), exist_ok=True)
        self.log = os.open(paths.log, os.O_CREAT | os.O_APPEND | os.O_RDWR | os.O_TRUNC, 0o666)
        try:
            Path(paths.params).write_text(order.params_json, encoding="utf-8")
            Path(paths.metrics).write_bytes(b"")
            if order.watch:
                begin_log(order.watch, order.known_code)
            if paths.wandb_config:
                Path(paths.wandb_config).write_text(order.wandb_config_json, encoding="utf-8")
            if paths.config_file and not order.problem:
                Path(paths.config_file).touch(mode=0o600)  # owner only, since the user's config may hold an API key
                Path(paths.config_file).write_text(order.config_text, encoding="utf-8")
            is_inside = order.launch.cwd.startswith(paths.run_dir + os.sep)
            os.makedirs(order.launch.cwd if is_inside else paths.run_dir, exist_ok=True)
        except (OSError, ValueError) as error:
            problem = f"could not make its files: {describe_os_error(error) if isinstance(error, OSError) else error}"
            with open(self.log, "w", errors="replace") as log:
                if isinstance(error, OSError) and error.errno not in _BAD_PATH and not _is_unwritable(paths.run_dir):
                    raise
                print(f"isorun: {problem}", file=log)
            raise RunCannotStart(problem) from None
        if order.problem:
            self.note(order.problem)
            self.close()
            raise RunCannotStart(order.problem)

    @property
    def log_size(self) -> int:
        return os.fstat(self.log).st_size

    def note(self, text: str) -> None:
        """Writes a line of isorun's own into the log."""
        with contextlib.suppress(OSError):
            os.write(self.log, f"\nisorun: {text}\n".encode())

    def check_log(self) -> None:
        """Records whether something has emptied the log, as a person might do to free disk space."""
        start = os.pread(self.log, 256, 0)
        self._was_erased |= not start.startswith(self._log_start)
        self._log_start = start

    def log_tail(self, since: int = 0) -> str:
        """Returns the end of the log: at most `LOG_TAIL_BYTES`, and nothing before the byte offset `since`."""
        start = max(since, self.log_size - LOG_TAIL_BYTES)
        return os.pread(self.log, LOG_TAIL_BYTES, start).decode(errors="replace")

    def warnings(self) -> list[AttemptWarning]:
        """Returns the `log_erased` warning, if the log has lost some of the attempt's output."""
        self.check_log()
        if self._was_erased or not os.fstat(self.log).st_nlink:
            return [AttemptWarning("log_erased", "its log was emptied, deleted or replaced while it ran")]
        return []

    def ask_trainer_to_stop(self) -> bool:
        """Asks a Lightning or transformers Trainer to stop. Returns False if the run has none."""
        with contextlib.suppress(OSError), open(self._paths.trainer_stop or "", "r+b") as file:
            return bool(file.write(b"stop"))
        return False

    def has_trainer_stopped(self) -> bool:
        """Returns whether the run's Lightning or transformers Trainer has stopped at isorun's request."""
        with contextlib.suppress(OSError):
            return HAS_STOPPED in Path(self._paths.trainer_stop or "").read_bytes()
        return False

    def close(self) -> None:
        os.close(self.log)
        if self._paths.trainer_stop:
            with contextlib.suppress(OSError):
                os.unlink(self._paths.trainer_stop)


def _is_unwritable(run_dir: str) -> bool:
    return os.path.isdir(run_dir) and not os.access(run_dir, os.W_OK | os.X_OK)
