"""The keys `ray` and `hosts`."""

import re

from isorun.config import values
from isorun.config.problems import Problems, brief, listing
from isorun.config.schema import HostKeys, RayKeys
from isorun.config.section import Section
from isorun.config.tree import YamlNode
from isorun.model.machines import LOCAL_HOST, Host, RayConfig

_WAYS = {"slurm": "`slurm: {}` for one job", "ray": "`ray: {}`", "hosts": "a list of machines"}
# No shell characters are allowed, since ssh can put the host's name into a shell command, such as a ProxyCommand.
_HOST_NAME = re.compile(r"(\w[\w.+-]*@)?\w[\w.:-]*", re.ASCII)


def check_ways(root: YamlNode, problems: Problems) -> None:
    """Reports a file that has more than one of `hosts`, `ray` and `slurm`, or leaves one blank.

    A blank `slurm:` would count as absent, and the runs would then train on the login node.
    """
    written = {name: root.value[name] for name in _WAYS if isinstance(root.value, dict) and name in root.value}
    for name, key in written.items():
        if key.line and key.value is None and not key.text:
            problems.add(key.line, f"`{name}` is empty; write {_WAYS[name]}, or take the key out to run here")
    if len(used := [name for name, key in written.items() if key.value is not None]) > 1:
        problems.add(written[used[-1]].line, f"{listing(used)} each say where runs go; keep one of them")


def read_ray(top: Section) -> RayConfig | None:
    if not (section := top.section("ray", RayKeys)):
        return None
    return RayConfig(section.get("address"), section.get("gpus"), section.get("gpus_per_node"))


def read_hosts(top: Section) -> tuple[Host, ...]:
    if "hosts" not in top:
        return ()
    if not isinstance(top["hosts"].value, list) or not top["hosts"].value:
        top.refuse("hosts", top["hosts"])
        return ()
    hosts: dict[str, Host] = {}
    for node in top["hosts"].children:
        section = Section(
            node if isinstance(node.value, dict) else YamlNode({"name": node}, node.line), HostKeys, top.problems
        )
        if "name" not in section:
            continue
        if not _HOST_NAME.fullmatch(name := section["name"].text):
            section.complain("name", f"`{brief(name)}` is no host's name; ports and options belong in ~/.ssh/config")
        elif re.fullmatch(r"[^:]+:\d+", name):
            section.complain("name", f"ssh takes no port in `{name}`; give it as `Port` in ~/.ssh/config")
        elif name in hosts:
            section.complain("name", f"the host `{name}` is listed twice; keep one")
        elif name == LOCAL_HOST and "python" in section:
            section.complain("python", "`local` has the sweep's own Python; give experiments a `python` instead")
        hosts[name] = Host(name, section.get("python"), values.read_devices(section))
    return tuple(hosts.values())
