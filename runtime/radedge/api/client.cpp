// A client of `radedge api`. It needs libcurl and nlohmann/json (libcurl4-openssl-dev, nlohmann-json3-dev).
//
//   c++ -std=c++17 client.cpp -lcurl -o client
//   ./client http://127.0.0.1:8760 scan.dcm                      any file, through /v1/analyse
//   ./client http://127.0.0.1:8760 frame.pgm demo-ultrasound     a raw frame, through /v2
//
// RADEDGE_TOKEN gives the token, and CURL_CA_BUNDLE the authority of a server with TLS.

#include <curl/curl.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <iostream>
#include <map>
#include <memory>
#include <nlohmann/json.hpp>
#include <iterator>
#include <stdexcept>
#include <string>
#include <vector>

using nlohmann::json;
using Outputs = std::map<std::string, std::string>;  // Each tensor's bytes, little-endian, row by row.

// Keep one for each thread: it keeps its connection open between frames.
class Client {
public:
    explicit Client(std::string address) : address_(std::move(address)) {}

    // A line for each frame or volume. Only a line whose status is "ok" has a verdict.
    json analyse(const std::string& file) { return json::parse(post("/v1/analyse", file, {})); }

    // Channels are 1 for grey, or 3 for RGB. A frame that is declined throws, with the reason.
    Outputs infer(const std::string& model, const std::string& pixels, int height, int width, int channels) {
        json frame = {{"name", "frame"}, {"datatype", "UINT8"}, {"shape", {height, width, channels}}};
        frame["parameters"]["binary_data_size"] = pixels.size();
        json request = {{"inputs", json::array({frame})}, {"parameters", {{"binary_data_output", true}}}};
        const std::string header = request.dump(), length = "Inference-Header-Content-Length";
        const std::string body = post("/v2/models/" + model + "/infer", header + pixels,
                                      {length + ": " + std::to_string(header.size())});

        curl_header* found = nullptr;
        if (curl_easy_header(curl_.get(), length.c_str(), 0, CURLH_HEADER, -1, &found) != CURLHE_OK)
            throw std::runtime_error("the answer has no binary tensors");
        std::size_t offset = std::stoul(found->value);
        const json answer = json::parse(body.substr(0, offset));
        Outputs outputs;
        for (const json& tensor : answer.at("outputs")) {
            const std::size_t size = tensor.at("parameters").at("binary_data_size");
            outputs[tensor.at("name")] = body.substr(offset, size);
            offset += size;
        }
        return outputs;
    }

private:
    std::string post(const std::string& path, const std::string& body, std::vector<std::string> lines) {
        lines.insert(lines.end(), {"Content-Type: application/octet-stream", "Expect:"});
        if (const char* token = std::getenv("RADEDGE_TOKEN"))
            lines.push_back(std::string("Authorization: Bearer ") + token);
        curl_slist* headers = nullptr;
        for (const std::string& line : lines) headers = curl_slist_append(headers, line.c_str());

        CURL* curl = curl_.get();
        std::string answer;
        if (const char* authority = std::getenv("CURL_CA_BUNDLE")) curl_easy_setopt(curl, CURLOPT_CAINFO, authority);
        curl_easy_setopt(curl, CURLOPT_URL, (address_ + path).c_str());
        curl_easy_setopt(curl, CURLOPT_NOPROXY, "*");  // A scan must not pass through a site's web proxy.
        curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers);
        curl_easy_setopt(curl, CURLOPT_POSTFIELDS, body.data());
        curl_easy_setopt(curl, CURLOPT_POSTFIELDSIZE_LARGE, static_cast<curl_off_t>(body.size()));
        curl_easy_setopt(curl, CURLOPT_WRITEDATA, &answer);
        curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, +[](char* data, size_t, size_t size, void* text) {
            static_cast<std::string*>(text)->append(data, size);
            return size;
        });
        const CURLcode outcome = curl_easy_perform(curl);
        curl_slist_free_all(headers);
        if (outcome != CURLE_OK) throw std::runtime_error(curl_easy_strerror(outcome));
        long status = 0;
        curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
        if (status != 200) throw std::runtime_error("HTTP " + std::to_string(status) + ": " + answer);
        return answer;
    }

    std::string address_;
    std::unique_ptr<CURL, decltype(&curl_easy_cleanup)> curl_{curl_easy_init(), curl_easy_cleanup};
};

template <typename T>
std::vector<T> values_of(const std::string& bytes) {
    std::vector<T> values(bytes.size() / sizeof(T));
    std::memcpy(values.data(), bytes.data(), values.size() * sizeof(T));
    return values;
}

int main(int count, char** arguments) try {
    if (count != 3 && count != 4) throw std::runtime_error("usage: client ADDRESS FILE, or ADDRESS PGM MODEL");
    std::ifstream file(arguments[2], std::ios::binary);
    if (!file) throw std::runtime_error(std::string(arguments[2]) + " cannot be read");
    const auto rest = [&file] { return std::string(std::istreambuf_iterator<char>(file), {}); };
    Client client(arguments[1]);
    if (count == 3) {
        for (const json& line : client.analyse(rest())) std::cout << line << '\n';
        return 0;
    }

    std::string magic;  // A PGM or PPM file stands in for a frame grabber.
    int width = 0, height = 0, brightest = 0;
    (file >> magic >> width >> height >> brightest).ignore();
    if ((magic != "P5" && magic != "P6") || brightest != 255)
        throw std::runtime_error("the frame is not an 8-bit binary PGM or PPM file with no comments");
    const Outputs outputs = client.infer(arguments[3], rest(), height, width, magic == "P6" ? 3 : 1);
    std::cout << json{{"label", outputs.at("label").substr(4)},  // Text follows its length.
                      {"probabilities", values_of<float>(outputs.at("probabilities"))},
                      {"roi", values_of<std::int32_t>(outputs.at("roi"))},
                      {"words", values_of<std::int32_t>(outputs.at("words"))}}
              << '\n';
} catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
}
