"""The app that bench-opencv serves. A POST of {"input": DEGREES} prepares a scanned page as an OCR service would."""

import pool_app


def load():
    threads = pool_app.take_a_share()
    import cv2
    import numpy

    if threads:
        cv2.setNumThreads(threads)
    width = 1280
    height = 960
    page = numpy.random.default_rng(0).integers(0, 256, (height, width, 3), numpy.uint8)

    def prepare(degrees):
        rotation = cv2.getRotationMatrix2D((width / 2, height / 2), degrees, 1)
        upright = cv2.warpAffine(page, rotation, (width, height))
        smooth = cv2.GaussianBlur(upright, (7, 7), 0)
        small = cv2.resize(smooth, (800, 600), interpolation=cv2.INTER_CUBIC)
        edges = cv2.Canny(cv2.cvtColor(small, cv2.COLOR_BGR2GRAY), 50, 150)
        return {"edges": cv2.countNonZero(edges)}

    return prepare


prepare = load()
prepare(0)  # shows at once that it works
app = pool_app.serving(prepare)
