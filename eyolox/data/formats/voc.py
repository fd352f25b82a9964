"""Pascal VOC XML: a devkit with `ImageSets`, or a file beside each image."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from lxml import etree

from eyolox.data.box_usage import REJECTED
from eyolox.data.context import ReadContext
from eyolox.data.file_index import FileIndex
from eyolox.data.formats import parsing
from eyolox.data.formats import per_image_annotations as per_image
from eyolox.data.formats.per_image_annotations import RECORD_FORMAT, Document
from eyolox.data.names import format_list, normalize_class_name
from eyolox.data.problems import LabelError, ProblemList
from eyolox.data.validation import RawSplit

SUFFIX = ".xml"


def is_label_file(path: str) -> bool:
    return bool(re.search(r"(?i)<(\w+:)?annotation[\s>/]", parsing.peek_text(path)))


def find_labels(context: ReadContext) -> list[str]:
    return per_image.find_documents(context.index, SUFFIX, is_label_file)


def read_splits(context: ReadContext, label_paths: Sequence[str]) -> list[RawSplit]:
    return per_image.read_documents(context, _parse_documents(context, label_paths))


def read_image_sets(image_sets: Sequence[tuple[Path, str]], name: str) -> RawSplit:
    """Concatenate the (devkit, set) pairs. The classes come from all files of the devkits."""
    problems, keys = ProblemList(), []
    documents: dict[str, Document] = {}
    devkits: dict[Path, tuple[ReadContext, list[str]]] = {}
    for root, image_set in image_sets:
        list_path = os.path.abspath(Path(root, "ImageSets", "Main", f"{image_set}.txt"))
        if not os.path.isfile(list_path):
            reason = (
                "no such file; a VOC directory holds Annotations, JPEGImages and ImageSets/Main"
            )
            raise LabelError(list_path, reason)
        if root not in devkits:
            context = ReadContext(FileIndex.scan_directory(root), problems)
            documents |= (parsed_documents := _parse_documents(context, find_labels(context)))
            devkits[root] = context, list(parsed_documents)
        context, label_paths = devkits[root]
        keys += per_image.resolve_list(context.finder, list_path, label_paths, documents)
    class_names = per_image.merge_class_names(documents.values(), problems)
    raw = per_image.build_raw_split(name, (documents[key] for key in keys), class_names)
    raw.problems += problems
    return raw


def _parse_documents(context: ReadContext, paths: Sequence[str]) -> dict[str, Document]:
    documents = {path: Document(context.finder, path) for path in paths}
    for path in paths:
        try:
            if (root := _parse_xml(path)).tag == "annotation":
                _parse_annotation(documents[path], root)
            else:
                reason = f"not read: it holds <{root.tag}>, not VOC's <annotation>"
                context.problems.add_warning(documents.pop(path).path, reason)
        except LabelError as error:
            documents[path].problems.append(error.problem)
    return documents


def _parse_annotation(document: Document, root: etree._Element) -> None:
    document.filename = root.findtext("filename", "").strip()
    size = root.findtext("size/height"), root.findtext("size/width")
    document.declared_hw = parsing.parse_size(*size)
    for number, element in enumerate(root.iter("object"), 1):
        for box_element in element.findall("bndbox") or [etree.Element("bndbox")]:
            try:
                document.objects.append((number, *_parse_object(element, box_element)))
            except ValueError as error:
                document.problems.add_error(document.path, str(error), RECORD_FORMAT.format(number))
                document.dropped_counts[REJECTED] += 1
    for box_element in root.iter("bndbox"):
        if (tag := next(box_element.iterancestors()).tag) == "part":
            document.dropped_counts["<part> of an object"] += 1
        elif tag != "object":
            reason = f"<bndbox> is in <{tag}>; expected it directly in an <object>"
            document.problems.add_error(document.path, reason, f"line {box_element.sourceline}")
            document.dropped_counts[REJECTED] += 1


def _parse_object(
    element: etree._Element, box_element: etree._Element
) -> tuple[str, Sequence[float], bool]:
    """Return the class name, the corners and the `difficult` flag, or raise `ValueError`."""
    if not (name := normalize_class_name(_get_text(element, "name") or "")):
        raise ValueError("<name> is missing or empty")
    # VOC's coordinates are one-based. As in YOLOX, all four are shifted.
    box: Sequence[float] = [
        parsing.parse_number(_get_text(box_element, tag), f"<{tag}> in <bndbox>") - 1
        for tag in ("xmin", "ymin", "xmax", "ymax")
    ]
    if degrees := element.findtext("attributes/attribute[name='rotation']/value"):
        box = parsing.enclose_rotated_box(box, parsing.parse_number(degrees, "rotation"))
    return name, box, parsing.parse_flag(_get_text(element, "difficult"), "<difficult>")


def _get_text(element: etree._Element, tag: str) -> str | None:
    if len(texts := {(child.text or "").strip() for child in element.iterchildren(tag)}) > 1:
        raise ValueError(f"<{tag}> has several values: {format_list(sorted(texts))}; keep one")
    return next(iter(texts), None)


def _parse_xml(path: str) -> etree._Element:
    """Return the root element, with lower-case tags and no namespaces."""
    with parsing.read_file(path, parsing.MAX_IMAGE_LABEL_BYTES) as data:
        parser = etree.XMLParser(resolve_entities=False, remove_comments=True, remove_pis=True)
        try:
            root = etree.fromstring(data.lstrip(), parser)
        except etree.XMLSyntaxError as error:
            raise LabelError(path, f"not valid XML: {error.msg}") from error
    dtd = root.getroottree().docinfo.internalDTD
    if next(root.iter(etree.Entity), None) is not None or (dtd and dtd.entities()):
        raise LabelError(path, "XML entities are not allowed in labels")
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    return root
