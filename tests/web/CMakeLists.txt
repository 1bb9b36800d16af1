trainshed_test(web_test SOURCES web_test.cc DEPS server_http)
