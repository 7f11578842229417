"""Makes the contents of small source files."""

import io
import zipfile

import numpy as np
import openpyxl
import soundfile
from PIL import Image


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return str(folder)


def picture(format_="JPEG", mode="RGB", seed=0, **options):
    pixels = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), np.uint8)
    image = Image.fromarray(pixels).resize((32, 24), Image.Resampling.BILINEAR).convert(mode)
    image.save(packed := io.BytesIO(), format_, **options)
    return packed.getvalue()


def sound(samples, rate=8000, format_="WAV", **options):
    soundfile.write(packed := io.BytesIO(), samples, rate, format=format_, **options)
    return packed.getvalue()


def zipped(members, method=zipfile.ZIP_DEFLATED):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", method) as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, method)
    return packed.getvalue()


def workbook(sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    saved = io.BytesIO()
    book.save(saved)
    return saved.getvalue()
