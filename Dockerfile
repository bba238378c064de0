# docker build --target operator -t pdcluster-operator:0.2.0 .
# docker build --target engine   -t pdcluster-engine:0.2.0-cpu .
# docker build --target engine   -t pdcluster-engine:0.2.0-cuda --build-arg DEVICE=cuda .
#
# Dependencies have layers of their own, which only a change of their bounds rebuilds. The CUDA
# libraries come as wheels with torch, so both devices share a base; the node supplies the driver.
ARG BASE=docker.io/library/debian:bookworm-slim
ARG DEVICE=cpu


FROM ${BASE} AS python
RUN apt-get update -q \
 && DEBIAN_FRONTEND=noninteractive apt-get install -qy --no-install-recommends \
      ca-certificates python3 python3-venv \
 && rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb \
 && useradd --uid 65532 --user-group --home-dir /tmp --shell /usr/sbin/nologin pdcluster \
 && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH PYTHONUNBUFFERED=1 PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 \
    HOME=/tmp USER=pdcluster


# Triton compiles a launcher when a kernel first runs, so the CUDA image keeps this stage.
FROM python AS compiler
RUN apt-get update -q \
 && DEBIAN_FRONTEND=noninteractive apt-get install -qy --no-install-recommends gcc libc6-dev python3-dev \
 && rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb


FROM python AS requirements
COPY pyproject.toml /
RUN python -c 'import pathlib, tomllib; \
project = tomllib.load(open("/pyproject.toml", "rb"))["project"]; \
base, extra = project["dependencies"], project["optional-dependencies"]["engine"]; \
shared = [name for name in base if not name.startswith(("kopf", "kubernetes"))]; \
pathlib.Path("/operator.txt").write_text("\n".join(base)); \
pathlib.Path("/engine.txt").write_text("\n".join(shared + extra))'


FROM compiler AS package
ARG PIP_CERT PIP_INDEX_URL
RUN pip install 'setuptools>=77'
WORKDIR /source
COPY pyproject.toml setup.py MANIFEST.in README.md ./
COPY common common
COPY engine engine
COPY operator operator
RUN pip install --no-deps --no-build-isolation --prefix /package .


FROM python AS operator
ARG PIP_CERT PIP_INDEX_URL
COPY --from=requirements /operator.txt /opt/requirements.txt
RUN pip install -r /opt/requirements.txt
COPY --from=package /package /opt/venv
USER 65532:65532
ENTRYPOINT ["pdcluster"]
CMD ["operator"]


FROM python AS engine-cpu

FROM compiler AS engine-cuda
# NCCL finds InfiniBand and RoCE devices through the system's verbs library.
RUN apt-get update -q \
 && DEBIAN_FRONTEND=noninteractive apt-get install -qy --no-install-recommends ibverbs-providers \
 && rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb
# GKE mounts the node's driver at /usr/local/nvidia and does not tell the loader about it. Triton
# also looks for the driver in LD_LIBRARY_PATH. Elsewhere these folders do not exist.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib \
    PATH=$PATH:/usr/local/nvidia/bin


FROM engine-${DEVICE} AS engine
ARG DEVICE PIP_CERT PIP_INDEX_URL
# A requirement or a wheel's path, and where to find its CPU build. PyPI's is for CUDA.
ARG TORCH=torch==2.13.0
ARG TORCH_CPU_INDEX=https://download.pytorch.org/whl/cpu
COPY --from=requirements /engine.txt /opt/requirements.txt
# A third of what is installed is never loaded: NIXL's build for the other CUDA version, its
# expert-parallel kernels, and torch's headers and test programs.
RUN if [ "$DEVICE" = cpu ]; then pip install --no-deps --index-url "$TORCH_CPU_INDEX" "$TORCH"; \
    else pip install "$TORCH"; fi \
 && pip install -r /opt/requirements.txt \
 && unused=$(python -c 'import torch; print(13 if str(torch.version.cuda).startswith("12") else 12)') \
 && pip uninstall -y "nixl-cu$unused" \
 && cd /opt/venv/lib/python3*/site-packages \
 && rm -rf nixl_ep* torch/include torch/test torch/bin/protoc* torch/bin/test_*
COPY --from=package /package /opt/venv
# The extension is optional to pip, but an image without it would serve slowly and say nothing.
RUN python -c 'import pd_engine.kernels._native'
USER 65532:65532
ENTRYPOINT ["pd-engine"]
