"""Shows a remote object in a notebook. Its HTML is made here from escaped text, so a device can add no script."""

import base64
import html
from typing import Any

from ....common.wire.features import ONE_PROGRAM
from ...transport.calls import Calls
from ...transport.handle_codec import Handle


def mime_bundle(calls: Calls, handle: Handle) -> dict[str, str] | None:
    """Returns what a notebook shows for a handle, by MIME type.

    None makes the notebook show the handle's own `repr`, as it must once the session has ended.
    """
    if ONE_PROGRAM not in calls.features or calls.has_ended:
        return None
    try:
        shown: dict[str, Any] = calls.call("fleetrpc.object.show", handle)
    except Exception as error:
        return {"text/plain": f"{handle!r}, which cannot be shown: {str(error).splitlines()[0]}"}
    bundle = {"text/plain": f"{handle!r}\n{shown['text']}"}
    if "png" in shown:
        bundle["image/png"] = base64.b64encode(shown["png"]).decode()
    if "table" in shown:
        heading, *rows = shown["table"]
        lines = _row("th", heading), *(_row("td", each) for each in rows)
        bundle["text/html"] = f"<table><caption>{html.escape(repr(handle))}</caption>{''.join(lines)}</table>"
    return bundle


def _row(tag: str, cells: list[Any]) -> str:
    return "<tr>" + "".join(f"<{tag}>{html.escape(str(each))}</{tag}>" for each in cells) + "</tr>"
