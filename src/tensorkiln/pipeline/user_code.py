"""Gives each kernel, for each target, what of the user's it is to be compiled with or replaced by."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Sequence
from dataclasses import replace

from tensorkiln.artifact.model import LinkedObject
from tensorkiln.base.errors import CompileError
from tensorkiln.base.files import FilesRead
from tensorkiln.base.objects import Linking, UserObject
from tensorkiln.base.options import Options
from tensorkiln.base.targets import CPU_TARGETS, CpuTarget, Target, names_target
from tensorkiln.ir.kernel import Kernel
from tensorkiln.linking.finishing import UserCode
from tensorkiln.linking.objects import Found, find_object
from tensorkiln.linking.resolving import Resolver, blaming
from tensorkiln.linking.substitutes import Substitute
from tensorkiln.pipeline.backends import KernelCode, lower_kernel, symbol_of
from tensorkiln.pipeline.jobs import Job
from tensorkiln.pipeline.selection import compiled_as

_MOST_LISTED = 20


class UserParts:
    def __init__(
        self,
        listed: Sequence[tuple[Sequence[UserObject], str]],
        linking: Linking,
        targets: Sequence[Target],
        options: Options,
    ) -> None:
        """`listed` has each entry's objects, and the folder in which its source lies."""
        self.files = FilesRead()
        self.options = options
        self._substitutes = [Substitute(name, path, self._read(path)) for name, path in linking.substitutes]
        self.has_substitutes = bool(self._substitutes)
        self._used: dict[Target, list[Substitute]] = {target: [] for target in targets}
        self._resolvers: dict[Target, Resolver] = {}
        for target in targets:
            found: list[Found] = []
            for objects, first in ((linking.objects, ""), *listed):
                folders = [os.path.abspath(first), *linking.object_path]
                wanted = (
                    x for x in objects if not x.targets or any(names_target(n, target) for n in x.targets)
                )
                found += [find_object(x, folders, target, self.files) for x in wanted]
            self._resolvers[target] = Resolver(
                list(dict.fromkeys(found)), linking.object_path, target, options, self.files
            )

    def job(self, kernel: Kernel, target: Target) -> Job:
        if (
            isinstance(target, CpuTarget)
            and target.base
            and not (kernel.externs or any(x.words for x in kernel.stages))
        ):
            target = CPU_TARGETS[target.base] if CPU_TARGETS[target.base] in self._used else target
        job = Job(kernel, compiled_as(target, exactly=bool(kernel.externs)), self.options)
        if kernel.externs:
            linked, description = self._resolvers[target].resolve(kernel.externs)
            job = replace(job, user=UserCode(linked, "", description))
        if (substitute := self._substitute(job, target)) and substitute.form == "ll":
            description = f"{substitute}, on {target.name}"
            with blaming(description):
                text = substitute.as_ir(lower_kernel(kernel, job.target, self.options).text, job.target)
            job = replace(job, user=UserCode(job.user.linked if job.user else "", text, description))
        return job

    def finish(self, job: Job, target: Target, code: KernelCode) -> KernelCode:
        """A ready substitute is launched as the generated kernel would be."""
        substitute = self._substitute(job, target)
        if substitute is None or substitute.form == "ll":
            return code
        with blaming(f"{substitute}, on {target.name}"):
            if substitute.form == "ptx":
                return replace(code, binary=substitute.as_ptx(code.binary))
            return replace(code, ready=substitute.as_binary([x["name"] for x in code.launch["functions"]]))

    def check_all_are_used(self, kernels: Sequence[Kernel]) -> None:
        for substitute in self._substitutes:
            if not any(_names(substitute, kernel) for kernel in kernels):
                names = ", ".join(
                    [kernel.name for kernel in kernels[:_MOST_LISTED]]
                    + ["..."] * (len(kernels) > _MOST_LISTED)
                )
                raise CompileError(
                    f"{substitute}: there is no such kernel; the kernels are {names or 'none'}"
                )
            if not any(substitute in used for used in self._used.values()):
                names = ", ".join(target.name for target in self._used)
                raise CompileError(f"{substitute} is code for none of the targets: {names}")

    def objects(self, target: Target) -> list[LinkedObject]:
        found = [LinkedObject(x.name, x.digest) for x in self._resolvers[target].objects]
        return found + [
            LinkedObject(f"{x.kernel}={os.path.basename(x.path)}", hashlib.sha256(x.data).hexdigest())
            for x in self._used[target]
        ]

    def _read(self, path: str) -> bytes:
        data = self.files.read(path)
        if data is None:
            raise CompileError(f"--substitute: there is no file {path}")
        return data

    def _substitute(self, job: Job, target: Target) -> Substitute | None:
        fitting = [x for x in self._substitutes if _names(x, job.kernel) and x.is_for(target, job.target)]
        if len(fitting) > 1:
            raise CompileError(f"{fitting[0]} and {fitting[1].path} are both for {target.name}")
        self._used[target] += [x for x in fitting if x not in self._used[target]]
        return fitting[0] if fitting else None


def _names(substitute: Substitute, kernel: Kernel) -> bool:
    return substitute.kernel in (kernel.name, symbol_of(kernel))
