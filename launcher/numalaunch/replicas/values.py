"""Parsers for the options of `compose` and `bench`. Each raises a ValueError that says what to write instead."""

import ipaddress
import os
import re

from ..model.parsers import whole

MOST_REPLICAS = 1024
LAST_PORT = 65535

replica_count = whole(1, MOST_REPLICAS)
port = whole(1, LAST_PORT)


def url_path(text: str) -> str:
    if not re.fullmatch(r"/[!-~]*", text):
        raise ValueError("write a path without spaces, such as /health")
    return text


def image(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9\[][\w.:/@\[\]-]*", text, re.ASCII):
        raise ValueError("write an image name such as vllm/vllm-openai-cpu:latest")
    return text


def size(text: str) -> str:
    if not (match := re.fullmatch(r"([1-9][0-9]{0,11}) ?([kmg])(?:i?b?)", text.lower())):
        raise ValueError("write a size such as 512m or 4g")
    return match[1] + match[2]


def published(text: str) -> str:
    """Return ADDRESS:PORT, on loopback unless an address is given."""
    host, _, number = text.rpartition(":")
    if host in ("", "localhost"):
        host = "127.0.0.1"
    try:
        address = ipaddress.ip_address(host.strip("[]"))
        port_number = port(number)
    except ValueError:
        raise ValueError("write PORT, or ADDRESS:PORT such as 0.0.0.0:8000 to serve other hosts") from None
    if "%" in str(address):
        raise ValueError("write an IPv6 address without a %scope, which nginx and Docker do not take, or [::]")
    if address.version == 6:
        return f"[{address}]:{port_number}"
    return f"{address}:{port_number}"


def host_folder(text: str) -> str:
    """Make the folder absolute, since Compose would look for it beside its own file."""
    if not text or ":" in text:
        raise ValueError("write a folder of the host, without a colon")
    return os.path.abspath(os.path.expanduser(text))


def standalone_folder(text: str) -> str:
    folder = host_folder(text)
    if not os.path.isfile(f"{folder}/numalaunch"):
        raise ValueError("write a folder that scripts/build-standalone has filled")
    return folder


def volume(text: str) -> str:
    if not (match := re.fullmatch(r"([^:]+)(:/[^:]*(?::[A-Za-z,]+)?)", text)):
        raise ValueError("write SOURCE:TARGET or SOURCE:TARGET:ro, such as ./models:/models:ro")
    source, rest = match.groups()
    is_name = re.fullmatch(r"[A-Za-z0-9][\w.-]+", source, re.ASCII)
    if is_name:
        return source + rest
    return host_folder(source) + rest
