FROM localhost/base
COPY gpu-double server-double trainer-double tritonserver /usr/local/bin/
COPY libnvidia_ml.so /usr/local/lib/
