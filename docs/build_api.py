"""Build api.md from the docstrings.

Usage: python docs/build_api.py
"""

import inspect
import re
import textwrap
from dataclasses import is_dataclass
from pathlib import Path

import torchml

PACKAGES = ["estimators", "head", "nn", "optim", "training", "pipelines", "datasets", "search"]
PACKAGES += ["io", "functional", "manifolds", "plot", "experiments"]
INTRODUCTION = """\
Generated from the docstrings by `python docs/build_api.py`. The examples assume
`import numpy as np`, `import torch`, `import torchml`, and an import of the name they describe."""
SECTION_PATTERN = re.compile(
    r"^(Args|Attributes|Returns|Raises|Yields|Shape|Examples):\n((?: {4}.*\n|\n(?= {4}))+)", re.M
)


def format_signature(function):
    """Return the parameters with their defaults, without annotations, `self` or `cls`."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name not in ("self", "cls")
    ]
    signature = str(inspect.Signature(parameters))
    return re.sub(r"<(?:built-in )?function (\w+)[^>]*>", r"\1", signature)


def render_section(match):
    title, body = match[1], textwrap.dedent(match[2])
    if title == "Examples":
        body = f"```pycon\n{body}```\n"
    elif title in ("Args", "Attributes", "Raises"):
        body = re.sub(r"^([\w*, ]+): ", r"- `\1`: ", re.sub(r"\n +", " ", body), flags=re.M)
    return f"*{title}*\n\n{body}"


def render_docstring(docstring):
    """Convert a Google-style docstring to Markdown."""
    return SECTION_PATTERN.sub(render_section, docstring.strip() + "\n").strip()


def get_docstring(item):
    """Return the docstring, with the arguments that a dataclass among its bases declares."""
    docstring = inspect.getdoc(item) + "\n"
    for base in filter(is_dataclass, getattr(item, "__mro__", ())[1:]):
        for arguments in re.findall(r"Args:\n((?: {4}.*\n)+)", inspect.getdoc(base) + "\n"):
            docstring = re.sub(r"Args:\n(?: {4}.*\n)+", rf"\g<0>{arguments}", docstring)
    return docstring


def is_from_torchml(item):
    return getattr(item, "__module__", "").startswith("torchml")


def render_members(cls, documented_in):
    """Yield a list item for each public method and property that torchml defines and documents.

    Args:
        cls: The class.
        documented_in: Maps each member that is already on the page to its class's name. Such a
            member gets only its summary and a link. The new members are added.
    """
    members = {}
    for base in filter(is_from_torchml, reversed(cls.__mro__)):
        for name, member in vars(base).items():
            # scikit-learn wraps some methods in descriptors.
            member = getattr(member, "__func__", getattr(member, "__wrapped__", member))
            function = getattr(member, "fget", member)
            is_public = name[0] != "_" and member.__doc__
            if is_public and callable(function) and is_from_torchml(function):
                members[name] = member
    for name, member in sorted(members.items()):
        signature = "" if isinstance(member, property) else format_signature(member)
        text = render_docstring(inspect.getdoc(member))
        owner = documented_in.setdefault((name, text), cls.__name__)
        if owner != cls.__name__ and "\n" in text:
            text = f"{text.splitlines()[0]} See [`{owner}`](#{owner.lower()})."
        yield f"- `{name}{signature}`: {textwrap.indent(text, '  ').lstrip()}"


def render_entries(package, names, documented_in):
    for name in names:
        item = getattr(package, name)
        if is_from_torchml(item) and item.__doc__:
            yield f"### {name}\n\n`{name}{format_signature(item)}`"
            yield render_docstring(get_docstring(item))
            if inspect.isclass(item) and (members := list(render_members(item, documented_in))):
                yield "*Members*\n\n" + "\n".join(members)


def render_page():
    documented_in = {}
    links = " · ".join(f"[{name}](#torchml{name})" for name in PACKAGES)
    blocks = ["# API reference", INTRODUCTION, f"[torchml](#torchml) · {links}", "## torchml"]
    blocks += render_entries(torchml, torchml.__all__, documented_in)
    for package_name in PACKAGES:
        package = getattr(torchml, package_name)
        names = [name for name in package.__all__ if name not in torchml.__all__]
        blocks += [f"## torchml.{package_name}", *render_entries(package, names, documented_in)]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(render_page())
