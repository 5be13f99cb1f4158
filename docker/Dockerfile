# The context is a checkout, or the source folder of a project from 'fabriclab compose'.
ARG BASE_IMAGE=python:3.13-slim

FROM ${BASE_IMAGE} AS build
COPY . /source
# With wheels in docker/wheels, no package index is asked.
RUN python3 -m venv /opt/fabriclab \
 && if [ -d /source/docker/wheels ]; then export PIP_NO_INDEX=1 PIP_FIND_LINKS=/source/docker/wheels; fi \
 && /opt/fabriclab/bin/pip install --no-cache-dir --quiet /source \
 && /opt/fabriclab/bin/pip uninstall --yes --quiet pip setuptools

FROM ${BASE_IMAGE}
COPY --from=build /opt/fabriclab /opt/fabriclab
RUN useradd --uid 10001 --no-create-home fabriclab \
 && install -d -o fabriclab -m 700 /var/lib/fabriclab /run/fabriclab
ENV PATH=/opt/fabriclab/bin:/usr/local/bin:/usr/bin:/bin FABRICLAB_HOME=/var/lib/fabriclab
USER 10001
WORKDIR /tmp
CMD ["fabriclab", "--help"]
