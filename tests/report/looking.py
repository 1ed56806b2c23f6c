"""What a reader sees on a page."""

from graphcheck.report import terminal

_CUT = """() => [...document.querySelectorAll("main *")].filter((element) => {
  const own = [...element.childNodes].some((node) => node.nodeType === Node.TEXT_NODE && node.data.trim());
  if (!own || element.closest("svg") || !element.checkVisibility()) return false;
  const edge = Math.min(element.closest("#scroller, .card, main").getBoundingClientRect().right, innerWidth);
  const clipped = element.clientWidth && element.scrollWidth > element.clientWidth + 1;
  return clipped || element.getBoundingClientRect().right > edge + 1;
}).map((element) => element.textContent)"""

_DOTS = """() => {
  const { left, top } = document.getElementById("plot").getBoundingClientRect();
  const paths = [...document.querySelectorAll("#plot .dots")].map((path) => path.getAttribute("d")).join("");
  const dots = [...paths.matchAll(/M(\\S+) (\\S+?)h/g)].map(([, x, y]) => [left + +x, top + +y]);
  return dots.sort((a, b) => a[0] - b[0]);
}"""

_CHOICE = """() => {
  const marked = (id) => [...document.querySelectorAll(`#${id} [aria-selected=true]`)].filter((row) => {
    const [inner, outer] = [row, document.getElementById(id)].map((e) => e.getBoundingClientRect());
    return inner.height > 0 && inner.top >= outer.top - 1 && inner.bottom <= outer.bottom + 1;
  });
  const ring = document.querySelector("#plot .ring").cx.baseVal.value;
  const { left } = document.getElementById("plot").getBoundingClientRect();
  return {
    chart: (DOTS)().findIndex(([x]) => Math.abs(x - left - ring) < 0.06),
    detail: Number(document.getElementById("detail-place").textContent.split(" ")[1]),
    table: marked("scroller").map((row) => Number(row.cells[0].textContent)),
    tree: marked("tree").map((row) => row.title),
  };
}""".replace("DOTS", _DOTS)


def column(page, name):
    return page.locator(f"#layers td.{name}").all_text_contents()


def cut_texts(page):
    """The texts that are off the screen, or that their box cuts."""
    return page.evaluate(_CUT)


def dots(page):
    """Where each layer's dot is on the screen."""
    page.locator("#plot-box").scroll_into_view_if_needed()
    return page.evaluate(_DOTS)


def chosen(page, report):
    """The position of the one layer that the chart, the detail, the table and the tree all show."""
    seen = page.evaluate(_CHOICE)
    at = seen["detail"]
    assert (seen["chart"], seen["table"]) == (at, [at])
    assert set(seen["tree"]) == set(report.layers[at].modules)
    return at


def facts(page):
    texts = page.locator("#detail-facts > *").all_text_contents()
    return dict(zip(texts[::2], texts[1::2], strict=True))


def colour(page, selector, of="color"):
    """The name of a colour in the page's palette."""
    return page.locator(selector).first.evaluate(
        """(element, of) => ["bad", "warn", "good", "broken", "accent", "muted", "ink"].find((name) => {
          const probe = document.body.appendChild(document.createElement("i"));
          probe.style.color = `var(--${name})`;
          return getComputedStyle(probe).color === getComputedStyle(element)[of];
        })""",
        of,
    )


def cells(page):
    """The map's cells that are plainly coloured, as hovering tells them."""
    return page.eval_on_selector_all(
        "#map .cell",
        "all => all.filter((c) => c.getAttribute('fill-opacity') > 0.1).map((c) => c.textContent)",
    )


def unsaid(page, report):
    """The words and numbers of the terminal's report that the page lacks."""

    def words(text):
        return {word.strip("(),:;.").lower() for word in text.split()}

    labels = {"source", "worst", "cost", "most", "own", "error", "not", "checked", "->", ""}
    return words(terminal.as_text(report)) - words(page.inner_text("main")) - labels
