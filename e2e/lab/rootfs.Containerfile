# An image of one folder. It sleeps by default, so busybox also serves as the pod sandbox.
FROM scratch
COPY . /
ENV PATH=/usr/local/bin:/usr/bin:/bin
CMD ["sh", "-c", "trap exit TERM; sleep 2147483647 & wait"]
