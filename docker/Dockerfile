# vLLM behind numalaunch. It takes the same arguments as the base image.
#   scripts/build-zipapp docker/numalaunch.pyz
#   docker build -t vllm-numalaunch docker
ARG BASE_IMAGE=vllm/vllm-openai-cpu:latest
FROM ${BASE_IMAGE}

COPY numalaunch.pyz /usr/local/bin/numalaunch
COPY check-base /usr/local/share/numalaunch/
RUN ["sh", "/usr/local/share/numalaunch/check-base"]

# PID 1 loses a SIGTERM that it has no handler for, so env holds the signal until the launcher has one.
ENTRYPOINT ["env", "--block-signal=TERM", "python3", "-I", "/usr/local/bin/numalaunch", "--", "vllm", "serve"]
