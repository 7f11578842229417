# A worker image, which spares each worker from installing TensorFlow as it starts.
# Build it from the repository's root, with the versions of the machine that runs `shardmill`.
# docs/scale.md has the commands.
ARG PYTHON=3.11
# The version of Beam in constraints.txt.
ARG BEAM=2.77.0

FROM apache/beam_python${PYTHON}_sdk:${BEAM} AS beam

FROM python:${PYTHON}-slim
ARG EXTRAS=delta,iceberg,postgresql,s3,sqlite,text,tokenizers
# A file in the repository's root that pins the libraries.
ARG VERSIONS=constraints.txt
COPY . /source
RUN pip install --no-cache-dir --constraint "/source/${VERSIONS}" "/source[${EXTRAS}]" \
    && rm -rf /source
COPY --from=beam /opt/apache/beam /opt/apache/beam
ENTRYPOINT ["/opt/apache/beam/boot"]
