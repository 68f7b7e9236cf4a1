"""Drawing for the widgets that render a line at a time."""

from textual.content import Content
from textual.strip import Strip
from textual.visual import Visual
from textual.widget import Widget


def draw_line(widget: Widget, text: Content, width: int, component: str | None = None) -> Strip:
    """Render text as exactly `width` cells, on the background of the component class if given."""
    style = widget.get_visual_style(component) if component else widget.visual_style
    strips = Visual.to_strips(widget, text.truncate(width), width, 1, style, apply_selection=False)
    return (strips[0] if strips else Strip([])).adjust_cell_length(width, style.rich_style)
