// A client of the OCI registry protocol, for one model.
#pragma once

#include <string>

#include "runtime/store/download.h"
#include "runtime/store/manifest.h"
#include "runtime/store/model_name.h"

namespace temper {

class Registry {
 public:
  // `name.host` must be set.
  Registry(const ModelName& name, bool is_plain_http, TransferOptions transfer_options);

  // Returns the manifest's bytes, verified against the Docker-Content-Digest header if there is
  // one.
  std::string fetch_manifest();
  // Returns the download job for `layer`, without its path. The job refers to this object.
  Download make_blob_download(const Layer& layer);

 private:
  std::string renew_token(const HttpResponse& unauthorized_response);

  ModelName name_;
  std::string url_;  // Base URL of the repository.
  TransferOptions transfer_options_;
  std::string token_;
};

}  // namespace temper
