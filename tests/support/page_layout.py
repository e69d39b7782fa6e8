"""Finding the text that a page loses on paper or on a phone."""

# A4 is 210 mm wide. Margins of 20 mm leave 170 mm, at 96 pixels to the inch.
WIDTHS = {"print": 642, "screen": 390}

_CUT_OFF = """() => {
  const cutOff = [], texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  while (texts.nextNode()) {
    const text = texts.currentNode, range = document.createRange();
    range.selectNodeContents(text);
    const box = range.getBoundingClientRect();
    if (!text.data.trim() || !box.width) continue;
    let isCut = box.left + scrollX < -1 || box.right + scrollX > document.documentElement.clientWidth + 1;
    for (let parent = text.parentElement; parent != document.body; parent = parent.parentElement) {
      if (getComputedStyle(parent).overflowX == "visible") continue;
      const frame = parent.getBoundingClientRect();
      isCut ||= box.left < frame.left - 1 || box.right > frame.right + 1;
      // A letter is lower than its line, so a little of the line may be cut.
      const slack = box.height / 4;
      isCut ||= box.top < frame.top - slack || box.bottom > frame.bottom + slack;
    }
    if (isCut) cutOff.push(text.data.trim().slice(0, 60));
  }
  return cutOff;
}"""


def lost_text(page):
    """Return the text of an open page that lies beyond its edge, or that only scrolling sideways shows, by medium."""
    lost = {}
    for media, width in WIDTHS.items():
        page.emulate_media(media=media)
        page.set_viewport_size({"width": width, "height": 800})
        cut_off = page.evaluate(_CUT_OFF)
        if cut_off:
            lost[media] = cut_off
    return lost
