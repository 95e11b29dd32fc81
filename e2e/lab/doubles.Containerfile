FROM localhost/base
COPY dra-double gpu-double server-double trainer-double tritonserver /usr/local/bin/
COPY libnvidia_ml.so /usr/local/lib/
