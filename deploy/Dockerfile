# Build it in a clone, with your script beside this folder: docker build -f deploy/Dockerfile -t YOUR_IMAGE .
# torch's wheel brings its own CUDA and NCCL. The node supplies the driver.
FROM python:3.12-slim

COPY pyproject.toml README.md LICENSE /tmp/reknit/
COPY src /tmp/reknit/src
RUN pip install --no-cache-dir '/tmp/reknit[metrics]' && rm -r /tmp/reknit

WORKDIR /app
COPY train.py .
