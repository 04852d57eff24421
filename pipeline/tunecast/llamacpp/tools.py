"""Decides which llama.cpp a run uses for what, and has it ready when it is needed."""

import platform
from pathlib import Path

from tunecast import progress
from tunecast.config.sections import LlamaCppSettings
from tunecast.errors import StageError
from tunecast.llamacpp import native, toolchain
from tunecast.llamacpp.toolchain import Runtime

# Parameters times tokens from which the checks lose more time in the prebuilt x86 runtime than a build takes.
WORTH_A_BUILD = 2e13


def _no_prebuilt_note() -> Path:
    return toolchain.prebuilt().folder.parent / f"none-for-{platform.system()}-{platform.machine()}"


class Tools:
    def __init__(self, settings: LlamaCppSettings) -> None:
        self._settings = settings
        self._build: native.Build | None = None
        self._installed = False
        self.stock_quantizer = False
        """Set when the vectorized one has failed on this machine."""
        self.converter = toolchain.converter(settings.folder)
        self.runtime = self._pinned()
        """The runtime in the keys. It quantizes, so that files do not depend on what a machine has built."""

    def _pinned(self) -> Runtime:
        if self._settings.folder:
            return toolchain.own_runtime(self._settings.folder)
        lacking = self.may_build and _no_prebuilt_note().exists()
        return native.runtime() if self._settings.runtime == "native" or lacking else toolchain.prebuilt()

    @property
    def may_build(self) -> bool:
        return self._settings.runtime == "auto" and not self._settings.folder

    def install(self, converter: bool = True) -> None:
        if self._installed:
            return
        native.take_from_drive()
        if converter:
            toolchain.install_libraries()
            if not self._settings.folder:
                toolchain.install_source()
        if self.runtime == toolchain.prebuilt():
            try:
                toolchain.install_prebuilt()
            except toolchain.NoPrebuilt as error:
                if not self.may_build:
                    raise
                progress.say(f"{error} It is built from source instead.")
                _no_prebuilt_note().touch()
                self.runtime = native.runtime()
        if self.runtime == native.runtime() and not native.is_built():
            native.Build().finish()
        self._installed = True

    def require_native(self) -> None:
        """For an architecture that is newer than the prebuilt runtime."""
        self.runtime, self._installed = native.runtime(), False

    def leave_gpu(self) -> None:
        self.runtime = self.runtime.on_cpu()

    def expect(self, parameters: int, tokens: int) -> None:
        """Start a build beside training if the checks to come make it worth its time."""
        pays = parameters * tokens > WORTH_A_BUILD and platform.machine() == "x86_64" and not self.runtime.uses_gpu()
        native.take_from_drive()
        if self.may_build and pays and not (self._build or native.is_built()):
            if tool := native.missing_tool():
                progress.say(f"There is no {tool} to build a faster llama.cpp, so the checks use the prebuilt one.")
            else:
                self._build = native.Build()

    def for_checks(self) -> Runtime:
        """The fastest runtime at hand, under the pinned one's key."""
        build, self._build = self._build, None
        if build:
            try:
                build.finish()
            except StageError as error:
                progress.say(f"{error}\nThe checks use the prebuilt llama.cpp.")
        if self.may_build and native.is_built() and not self.runtime.uses_gpu():
            return Runtime(self.runtime.version, native.runtime().folder, self.runtime.cpu_only)
        return self.runtime

    def close(self) -> None:
        if self._build:
            self._build.stop()
