FROM python:3.14-slim

RUN --mount=target=/source pip install --no-cache-dir "/source[postgres,skills,otel]" -c /source/constraints.txt
RUN useradd --create-home --uid 1000 quiesce && install -d -o quiesce /workspace

# Your tools and quiesce.yaml go here.
WORKDIR /app
COPY deploy/quiesce.yaml .
USER quiesce
ENV QUIESCE_HOME=/home/quiesce/state

EXPOSE 8000
HEALTHCHECK --start-period=30s CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
ENTRYPOINT ["quiesce"]
CMD ["serve", "--host", "0.0.0.0"]
