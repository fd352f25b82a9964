"""An HTTP server that returns the JSON of `eyolox predict`.

pip install fastapi uvicorn
python -m examples.server model.onnx
curl --data-binary @photo.jpg http://127.0.0.1:8000/detect
"""

import argparse
import io
from typing import Any

import uvicorn
from fastapi import FastAPI, HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from PIL import Image

import eyolox

MAX_UPLOAD_BYTES = 20 << 20
MAX_PIXELS = 50_000_000  # a small file can decode to gigabytes
MAX_CONNECTIONS = 16  # each holds an upload in memory


def create_app(detector: eyolox.Detector) -> FastAPI:
    app = FastAPI(title="EYOLOX")

    @app.post("/detect")
    async def detect(request: Request) -> dict[str, Any]:
        content = bytearray()
        async for chunk in request.stream():  # a client may omit or misstate Content-Length
            content += chunk
            if len(content) > MAX_UPLOAD_BYTES:
                raise HTTPException(413, f"The upload exceeds {MAX_UPLOAD_BYTES >> 20} MiB.")
        return await run_in_threadpool(detect_objects, detector, bytes(content))

    return app


def detect_objects(detector: eyolox.Detector, content: bytes) -> dict[str, Any]:
    try:
        width, height = Image.open(io.BytesIO(content)).size
        if width * height > MAX_PIXELS:
            raise HTTPException(413, f"The image exceeds {MAX_PIXELS:,} pixels.")
        detections: Any = detector(content)
    except (OSError, ValueError, Image.DecompressionBombError, eyolox.EyoloxError) as error:
        raise HTTPException(400, "The request's body must be a readable image file.") from error
    records = [
        {
            "xyxy": xyxy.astype(float).round(2).tolist(),
            "score": round(float(score), 5),
            "class_id": int(class_id),
            "class_name": str(data["class_name"]),
        }
        for xyxy, _, score, class_id, _, data in detections
    ]
    return {"source": "upload", "detections": records}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a checkpoint or an export")
    parser.add_argument("--host", default="127.0.0.1", help="the server has no authentication")
    parser.add_argument("--port", type=int, default=8000)
    args = parser.parse_args()
    app = create_app(eyolox.Detector(args.model))
    uvicorn.run(app, host=args.host, port=args.port, limit_concurrency=MAX_CONNECTIONS)


if __name__ == "__main__":
    main()
