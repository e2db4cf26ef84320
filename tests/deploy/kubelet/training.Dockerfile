# A training image that knows nothing of stallwatch. To keep it small, the test mounts torch.
ARG BASE
FROM ${BASE}
RUN mkdir -p /usr/lib/python3/dist-packages && echo /opt/site-packages > /usr/lib/python3/dist-packages/torch.pth \
    && printf '#!/bin/sh\nexec python3 -m torch.distributed.run "$@"\n' > /usr/bin/torchrun && chmod 755 /usr/bin/torchrun
WORKDIR /srv
COPY train.py .
ENV GLOO_SOCKET_IFNAME=lo OMP_NUM_THREADS=1 PET_LOCAL_ADDR=127.0.0.1 PYTHONPATH=/srv/library
USER 1000
