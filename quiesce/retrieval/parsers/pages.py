"""Extraction of a web page's main content, without boilerplate.

Readability finds an article's prose but drops tables, code, headings and the other posts of a thread. It is therefore
used only to select elements, and the Markdown is generated from the original tree.
"""

import copy
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

import lxml.html
from html_to_markdown import ConversionOptions, PreprocessingOptions, convert
from lxml.etree import strip_attributes, strip_tags
from lxml.html import HtmlElement
from readability import Document
from readability.readability import Unparseable

SMALL_PAGE_BYTES, MIN_ARTICLE_BYTES = 2000, 250  # bytes of text
MAX_DEPTH = 80

_NON_CONTENT = "//script | //style | //template | //svg | //iframe | //title | //meta | //link | //rt | //rp"
_LINE_NUMBERS = "//*[@class='linenos']"
_STYLE = "translate(@style, ' ', '')"
_HIDDEN_STYLE = f"contains({_STYLE}, 'display:none') or contains({_STYLE}, 'visibility:hidden')"
_HIDDEN = f"/*/*//*[@hidden != 'until-found' or {_HIDDEN_STYLE}] | //select | //button"
_BOILERPLATE = re.compile(
    r"(?<![a-z])(?:aside|dialog|nav|navbar|navigation|menu|sidebar|footer|foot|breadcrumbs?|share|social|related|ads?"
    r"|recommend|banner|cookie|modal|popup|toolbar|pagination|copyright|newsletter|promo|widget|contentinfo)(?![a-z])"
)
_FIGURE = re.compile("figure|caption|gallery|slideshow|credit")
_STRUCTURAL_TAGS = ("pre", "table", "h2", "h3", "h4", "h5", "h6")
_HEADED_LISTS = ".//*[self::ul or self::ol][preceding-sibling::*[1][self::h2 or self::h3]]"
_HEADLINE = "//article//h1 | //h1[string-length(normalize-space()) > 25]"  # excludes a site name
_LAYOUT_TABLES = "//table[.//pre or .//table or .//h1 or .//h2 or .//h3]"  # a cell in Markdown holds only one line
_OPTIONS = ConversionOptions(
    extract_metadata=False,
    skip_images=True,
    compact_tables=True,
    sup_symbol="^",
    strip_tags=["b", "strong", "i", "em", "u", "mark", "ins", "form"],
    preprocessing=PreprocessingOptions(enabled=False),
)


def extract_page(html: str, url: str | None = None) -> tuple[str, str]:
    """Return the title and the Markdown of `html`. Without `url`, as for a local file, boilerplate is kept."""
    parser = lxml.html.HTMLParser(encoding="utf-8", huge_tree=True, remove_comments=True, remove_pis=True)
    page = lxml.html.document_fromstring(html.encode(errors="replace") + b"<p>", parser)  # an empty page is no error
    title = " ".join((page.findtext(".//title") or "").split())
    if url:
        page.make_links_absolute(url, handle_failures="discard")
    _normalize_page(page)
    visible = copy.deepcopy(page)
    _clear_elements(visible.xpath(_HIDDEN))
    for tree in (visible, page):  # a page that is entirely hidden until its script runs is still extracted
        strip_attributes(tree, "hidden", "style")
    text = (url and _to_markdown(_select_content(visible))) or _to_markdown([visible]) or _to_markdown([page])
    return title, text or page.text_content().strip() or title


def _to_markdown(elements: list[HtmlElement]) -> str:
    parts = (
        convert(lxml.html.tostring(element, encoding="unicode", with_tail=False), _OPTIONS) for element in elements
    )
    text = "\n\n".join(filter(None, ((part.content or "").strip() for part in parts)))
    return text if any(element.text_content().strip() for element in elements) else ""


def _clear_elements(elements: Iterable[HtmlElement]) -> None:
    """Clear `elements` in place. Removing them individually would copy the surrounding text each time."""
    for element in list(elements):
        element.clear(keep_tail=True)
        element.tag = "span"


def _normalize_page(page: HtmlElement) -> None:
    _clear_elements(page.xpath(f"{_NON_CONTENT} | {_LINE_NUMBERS}"))
    for head in page.findall("head"):  # the parser leaves content there, if a page has no <body>
        head.tag = "div"
    for link in list(page.iter("a")):
        link.attrib.pop("title", None)
        if not link.text_content().strip() or not link.get("href", "").startswith(("http", "mailto")):
            link.tag = "unwrap"
    for label in page.xpath(
        "//button[ancestor::*[self::h2 or self::h3 or self::h4 or self::h5 or self::th or self::dt]]"
    ):
        label.tag = "unwrap"
    strip_tags(page, "unwrap")
    for fallback in list(page.iter("noscript")):  # either a JavaScript notice or the complete no-script page
        fallback.tag = "div"
        if _count_text_bytes(fallback) < MIN_ARTICLE_BYTES:
            fallback.set("hidden")
    for table in page.xpath(_LAYOUT_TABLES):
        for part in (table, *table.xpath("./* | ./*/tr | ./tr/* | ./*/tr/*")):
            part.tag = "div" if part.tag in ("table", "thead", "tbody", "tfoot", "tr", "td", "th") else part.tag


def _count_text_bytes(element: HtmlElement) -> int:
    """Return the text size of `element` in UTF-8 bytes, which gives Chinese characters a proportionate weight."""
    return len("".join(element.text_content().split()).encode())


def _count_prose_bytes(element: HtmlElement) -> int:
    return _count_text_bytes(element) - sum(map(_count_text_bytes, element.iter("a")))


def _get_identifiers(element: HtmlElement) -> str:
    return " ".join([str(element.tag), *(element.get(name, "") for name in ("class", "id", "role"))]).lower()


def _find_outermost(root: HtmlElement, predicate: Callable[[HtmlElement], object]) -> Iterator[HtmlElement]:
    stack = list(root)
    while stack:
        if predicate(element := stack.pop()):
            yield element
        elif element.tag not in ("pre", "code", "table"):
            stack += element


def _remove_boilerplate(page: HtmlElement) -> HtmlElement:
    """Return a copy of `page` without boilerplate. An element with over half of the prose is always kept."""
    page, half_prose_bytes = copy.deepcopy(page), _count_prose_bytes(page) / 2
    _clear_elements(
        list(
            _find_outermost(
                page,
                lambda element: (
                    _BOILERPLATE.search(_get_identifiers(element)) and _count_prose_bytes(element) <= half_prose_bytes
                ),
            )
        )
    )
    return page


def _find_article_elements(page: HtmlElement) -> list[HtmlElement]:
    """Return the elements of `page` that Readability keeps, in document order."""
    elements = list(page.iter())
    for index, element in enumerate(elements):
        element.set("x", str(index))
    sample = copy.deepcopy(page)
    for container in sample.xpath("//h1/ancestor::div[.//p]"):  # Readability excludes a class such as "extra-wide"
        container.set("class", f"{container.get('class', '')} shadow")  # disables that rule without adding score
    with suppress(Unparseable):
        summary = lxml.html.fromstring(Document(sample).summary(html_partial=True))
        return [elements[index] for index in sorted(set(map(int, summary.xpath("//@x"))))]
    return []


def _prune_tree(root: HtmlElement, selected: set[HtmlElement]) -> None:
    structural = {*root.iter(*_STRUCTURAL_TAGS), *root.xpath(_HEADED_LISTS)}
    containers, half_prose_bytes = (
        {ancestor for element in structural for ancestor in element.iterancestors()},
        _count_prose_bytes(root) / 2,
    )

    def is_removable(element: HtmlElement) -> bool:
        if element in structural or element in containers or not structural.isdisjoint(element.iterancestors()):
            return False
        is_figure = _FIGURE.search(_get_identifiers(element)) and element.find(".//blockquote") is None
        return element not in selected or bool(is_figure and _count_prose_bytes(element) <= half_prose_bytes)

    _clear_elements(list(_find_outermost(root, is_removable)))


def _find_similar_elements(
    page: HtmlElement, post: HtmlElement | None, selected: set[HtmlElement]
) -> list[HtmlElement]:
    """Return the elements with the same class and ancestor tags as `post`, such as the other posts of a thread."""

    def get_signature(element: HtmlElement) -> list[str]:
        return [element.get("class"), *(candidate.tag for candidate in element.iterancestors())]

    min_size = _count_text_bytes(post) * 0.9
    while post is not None and _count_text_bytes(post) > min_size:
        if post.get("class") and post.tag != "p":
            candidates = [candidate for candidate in page.iter(post.tag) if candidate.get("class") == post.get("class")]
            candidates = [
                candidate
                for candidate in candidates
                if get_signature(candidate) == get_signature(post) and selected.isdisjoint(candidate.iter())
            ]
            if similar := [
                candidate
                for candidate in candidates
                if _count_prose_bytes(candidate) * 2 > _count_text_bytes(candidate)
            ]:
                return similar
        post = max(post, key=_count_text_bytes, default=None)
    return []


def _is_partial_selection(size: int, main: HtmlElement, selected: set[HtmlElement]) -> bool:
    """Return whether Readability selected only part of `main`, such as the longest entry of a manual."""
    return (
        size < _count_prose_bytes(main) * 0.7 and sum(element not in selected for element in main.iter("pre", "dt")) > 5
    )


def _select_content(full_page: HtmlElement) -> list[HtmlElement]:
    page = _remove_boilerplate(full_page)
    main = next(iter(page.xpath("//main | //*[@role='main']")), page)
    exceeds_max_depth = page.xpath("/*" * MAX_DEPTH)  # with unclosed tags, Readability loses text or takes minutes
    if (
        _count_text_bytes(full_page) > SMALL_PAGE_BYTES
        and not exceeds_max_depth
        and (article_elements := _find_article_elements(page))
    ):
        selected = set(article_elements)
        roots = [element for element in article_elements if selected.isdisjoint(element.iterancestors())]
        parts = [*roots, *_find_similar_elements(page, max(roots, key=_count_text_bytes), selected)]
        size = sum(map(_count_prose_bytes, parts))
        is_listing = size < min(SMALL_PAGE_BYTES / 2, _count_text_bytes(page) / 10) and not page.xpath(_HEADLINE)
        if size >= MIN_ARTICLE_BYTES and not is_listing and not _is_partial_selection(size, main, selected):
            for root in roots:
                _prune_tree(root, selected)
            return sorted(parts, key=lambda element: int(element.get("x", 0)))
    return [main]
