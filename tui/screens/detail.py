"""The base class of the screens that show one case or one kernel."""

from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.widgets import TabbedContent, TabPane

from stridewise.tui.screens.page import Page


class DetailPage(Page):
    """A page with tabs that the number keys choose, and Escape to go back."""

    AUTO_FOCUS = "TabPane VerticalScroll"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "app.pop_screen", "Back", tooltip="Go back"),
        *(Binding(str(number + 1), f"show_tab({number})", show=False) for number in range(9)),
    ]

    def action_show_tab(self, index: int) -> None:
        """Show and focus the tab at `index`, if there is one."""
        panes = list(self.query(TabPane))
        if index < len(panes):
            # Textual would go back to the tab that holds the focus.
            self.set_focus(None)
            self.query_one(TabbedContent).active = panes[index].id or ""
            self._focus_within(panes[index])

    def on_tabbed_content_tab_activated(self, event: TabbedContent.TabActivated) -> None:
        """Move the focus into a tab that has just become active."""
        if event.pane is event.tabbed_content.active_pane and not event.pane.has_focus_within:
            self._focus_within(event.pane)

    def _focus_within(self, pane: TabPane) -> None:
        self.set_focus(next((widget for widget in pane.query("*") if widget.can_focus), None))
