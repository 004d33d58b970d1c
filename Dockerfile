# `pcmm serve` without torch. See "In a container" in docs/serving.md.

FROM python:3.13-slim AS build
RUN apt-get update && apt-get install -y --no-install-recommends g++
RUN pip install uv && python -m venv /opt/pcmm
WORKDIR /source
COPY . .
RUN echo torch | PCMM_MIRACL=0 uv pip install --python /opt/pcmm --excludes - --compile-bytecode '.[serve]'

FROM python:3.13-slim
COPY --from=build /opt/pcmm /opt/pcmm
ENV PATH=/opt/pcmm/bin:$PATH
USER 65534:65534
EXPOSE 8000
ENTRYPOINT ["pcmm", "serve", "--host", "0.0.0.0"]
CMD ["/models"]
