"""Chromium and Firefox behind the few steps that a reader takes.

Playwright drives only a Firefox of its own making, so the system's is driven by Mozilla's Marionette.
"""

import gc
import html

DESKTOP, PHONE = 1000, 390  # widths in pixels
_HEIGHT = 700
_OFFLINE = {"network.dns.disabled": True}  # or Firefox looks up its own services


class Browser:
    def texts(self, selector):
        return self.run("(css) => [...document.querySelectorAll(css)].map((e) => e.textContent)", selector)

    def text(self, selector):
        """Return what can be read of an element."""
        return self.run("(css) => document.querySelector(css).innerText", selector)

    def facts(self):
        """Return what the page says of the chosen layer."""
        texts = self.texts("#detail-facts > *")
        return dict(zip(texts[::2], texts[1::2], strict=True))

    def chosen(self):
        return int(self.text("#detail-place").split()[1])

    def listed(self):
        """Return the position of each layer in the table."""
        return [int(text) for text in self.texts("#layers td.index")]


class Chromium(Browser):
    def __init__(self, show):
        self._show = show

    def open(self, path, width=DESKTOP):
        self._page = self._show(path, "phone" if width == PHONE else "desktop")

    def run(self, function, argument=None):
        return self._page.evaluate(function, argument)

    def click(self, selector):
        self._page.click(selector)

    def fill(self, selector, text):
        self._page.fill(selector, text)

    def enter(self, selector):
        self._page.press(selector, "Enter")


class Firefox(Browser):
    def __init__(self, program, folder):
        from marionette_driver.keys import Keys
        from marionette_driver.marionette import Marionette

        self._keys = Keys
        self._driver = Marionette(
            bin=program,
            port=0,
            headless=True,
            prefs=_OFFLINE,
            workspace=str(folder),
            gecko_log=str(folder / "gecko.log"),
        )
        self._driver.start_session()
        self._driver.set_window_rect(width=DESKTOP + 100, height=_HEIGHT + 200)

    def close(self):
        self._driver.cleanup()
        del self._driver
        gc.collect()  # its profile's destructor fails noisily if it waits until Python exits

    def open(self, path, width=DESKTOP):
        """A window of Firefox is 500 pixels wide at least, so the page is shown in a frame."""
        frame = f'<iframe src="{html.escape(path.as_uri())}" width="{width}" height="{_HEIGHT}"></iframe>'
        (window := path.with_name("window.html")).write_text(frame, encoding="utf-8")
        self._driver.navigate(window.as_uri())
        self._driver.switch_to_frame(0)

    def run(self, function, argument=None):
        return self._driver.execute_script(f"return ({function})(arguments[0]);", [argument])

    def click(self, selector):
        self._find(selector).click()

    def fill(self, selector, text):
        self._find(selector).clear()
        self._find(selector).send_keys(text)

    def enter(self, selector):
        self._find(selector).send_keys(self._keys.ENTER)

    def _find(self, selector):
        return self._driver.find_element("css selector", selector)
