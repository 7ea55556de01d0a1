"""Writes commands.md from the command line's own help. Run it with `make docs`."""

from collections import Counter
from importlib.metadata import entry_points
from pathlib import Path

from typer.main import get_command

from radedge.cli.app import program

PAGE = Path(__file__).parent / "commands.md"
HEAD = """# Commands

<!-- `make docs` writes this page from the commands' help. -->

`BUNDLE` is a bundle's folder, or `demo-ultrasound` or `demo-dbt`. Results go to stdout, and messages to \
stderr. The exit status is 0 if all went well, 1 if some input or check failed or no input got a verdict, \
and 2 if the command could not run.
"""


def commands(group, name="radedge"):
    added = {entry.name: entry for entry in entry_points(group="radedge.commands") if name == "radedge"}
    for word, command in group.commands.items():
        command = get_command(added[word].load()) if word in added else command
        if hasattr(command, "commands"):
            yield from commands(command, f"{name} {word}")
        else:
            yield f"{name} {word}", command


def entry(parameter):
    """The parameter's name, and what its help says."""
    text = parameter.help or ""
    if parameter.param_type_name == "argument":
        return f"`{parameter.name.upper()}`", text
    if parameter.secondary_opts and parameter.default:
        text += f" Default: {parameter.opts[0]}."
    elif not parameter.is_flag and not parameter.required and parameter.default not in (None, "", [], ()):
        text += f" Default: {parameter.default}."
    names = "/".join([*parameter.opts, *parameter.secondary_opts])
    return f"`{names}`", text.strip() + " Required." * parameter.required


def usage(name, command):
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    return " ".join([name, *(each.name.upper() + "..." * (each.nargs == -1) for each in arguments)])


def page():
    found = dict(commands(get_command(program())))
    entries = {
        name: [entry(each) for each in command.params if each.help and not each.hidden]
        for name, command in found.items()
    }
    uses = Counter(each for listed in entries.values() for each in listed)
    parts, first = [HEAD], {}
    for name, command in found.items():
        lines = [f"## {name}", "", f"`{usage(name, command)}`", "", " ".join(command.help.split()), ""]
        repeated = {}
        for each in entries[name]:
            if each[0] == "`BUNDLE`" and uses[each] > 1:
                continue
            if first.setdefault(each, name) == name:
                lines.append("- {}: {}".format(*each))
            else:  # An option that several commands share is described once.
                repeated.setdefault(first[each], []).append(each[0])
        for other, names in repeated.items():
            link = f"[`{other.removeprefix('radedge ')}`](#{other.replace(' ', '-')})"
            lines.append(f"- {', '.join(names)}: as for {link}.")
        parts.append("\n".join(lines).rstrip() + "\n")
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page())
