# From the repository's root: docker build --file deploy/docker/Dockerfile --tag fleetrpc .
FROM python:3.12-slim
ARG EXTRAS=arrays,tls
COPY . /source
RUN pip install --no-cache-dir "/source[${EXTRAS}]" \
    && useradd --uid 10001 --home-dir /data --create-home fleetrpc
USER 10001
ENV HOME=/data
WORKDIR /data
EXPOSE 9190
ENTRYPOINT ["fleetrpc"]
CMD ["tracker", "--host", "0.0.0.0", "--state-dir", "/data/tracker"]
