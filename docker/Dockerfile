# The build context is the project's top folder.
FROM python:3.15-slim

COPY pyproject.toml README.md LICENSE /src/
COPY celery_redlock /src/celery_redlock
RUN pip install --no-cache-dir /src && useradd --uid 10001 --no-create-home app

WORKDIR /app
COPY docker/tasks.py ./
ENV PYTHONUNBUFFERED=1
USER 10001
CMD ["celery", "-A", "tasks", "worker", "--loglevel=info"]
