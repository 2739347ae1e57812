# From the repository's root:  docker build -f k8s/Dockerfile -t headwatch:0.1.0 .
FROM vllm/vllm-openai:v0.36.0

COPY pyproject.toml constraints.txt README.md LICENSE /src/
COPY analyzers /src/analyzers
COPY pipelines /src/pipelines
COPY serving /src/serving
# The image has a newer NCCL than torch asks for. uv keeps it by the image's UV_OVERRIDE, and pip
# would downgrade it. The pins make the build fail rather than replace what was built for the GPU.
RUN uv pip list --system --format freeze > /src/image.txt \
    && grep -E '^(vllm|torch|triton|flashinfer|nvidia-|cuda-)' /src/image.txt > /src/pins.txt \
    && grep '^ray[-=]' /src/constraints.txt >> /src/pins.txt \
    && uv pip install --system --no-cache --constraint /src/pins.txt /src \
    && rm -rf /src \
    && useradd --uid 10001 --create-home headwatch

USER 10001
WORKDIR /home/headwatch
ENV HOME=/home/headwatch
ENTRYPOINT []
CMD ["headwatch", "serve"]
