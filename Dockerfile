FROM python:3.15.2-slim-trixie AS build
# Optional dependencies, such as [msk].
ARG EXTRAS=""
WORKDIR /source
COPY pyproject.toml constraints.txt README.md ./
COPY src src
RUN python -m venv --without-pip /opt/trimtab \
 && python -m pip --python /opt/trimtab/bin/python install --no-cache-dir --only-binary :all: \
      --constraint constraints.txt ".$EXTRAS" \
 && cd /opt/trimtab/lib/python3.15/site-packages \
 && find scipy sklearn -type d -name tests -prune -exec rm -r {} +

FROM python:3.15.2-slim-trixie
RUN useradd --uid 10001 --create-home --home-dir /data --key HOME_MODE=0755 trimtab
COPY --from=build /opt/trimtab /opt/trimtab
ENV PATH=/opt/trimtab/bin:$PATH PYTHONUNBUFFERED=1
USER 10001
WORKDIR /data
ENTRYPOINT ["trimtab"]
CMD ["run", "--config", "/etc/trimtab/trimtab.toml"]
